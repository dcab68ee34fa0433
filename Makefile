PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet -c constraints.txt

.PHONY: demo quick test lint docs bench

demo: .venv/product
	$(BIN)/blockpredict demo

# The fast tests that start no process. tests/quick.py chooses them.
quick: .venv/tests
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quick -n 2 --dist worksteal $(ARGS)

# More processes than cores, since many tests wait for a cluster or a timeout.
# Under PYTHONDONTWRITEBYTECODE, each process that they start would compile the package again.
test: .venv/tests
	$(BIN)/python -m compileall -q blockpredict workers
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy blockpredict workers
	$(BIN)/lint-imports

# Writes docs/reference/ from the code, and then the site to site/.
docs: .venv/tests
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m mkdocs build

bench: .venv/tests
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.limits)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e ".[segment]"
	touch $@

.venv/tests: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e ".[test]"
	touch $@ .venv/product

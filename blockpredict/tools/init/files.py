"""Writing a first config, and the schema beside it. Neither replaces a file."""

import ast
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from blockpredict.config import is_url
from blockpredict.config.fields import as_mapping
from blockpredict.config.json_schema import json_schema
from blockpredict.config.loading import read_config
from blockpredict.config.yaml_text import parse_yaml
from blockpredict.errors import ConfigError, ModelError, RefusedError
from blockpredict.tools.init.draft import MARK, Draft, indented

SCHEMA_FILE = "blockpredict.schema.json"
_HEADER = [
    f"# yaml-language-server: $schema=./{SCHEMA_FILE}",
    f"# It runs as it is, but only you can confirm what is marked {MARK}.",
    "# Paths start at this file's folder, and shapes are in z, y, x.",
]
_FOOTER = ["# On a cluster:", "# workers: {launcher: slurm, count: 8, queue: gpu}"]


def write_config(
    path: Path, model: str, input: str, weights: Sequence[str] = (), overrides: Sequence[str] = ()
) -> str:
    """Write a config that has been planned, and return its text."""
    path = path.expanduser().absolute()
    if os.path.lexists(path):
        raise RefusedError(f"{path} exists, and is left alone. Give another name with -o.")
    if path.suffix == ".json":
        raise RefusedError(f"{path} would be JSON, which has no comments. End it with .yaml.")
    if not path.parent.is_dir():
        raise RefusedError(f"There is no folder {path.parent}. Make it, or change -o.")
    results = _free_name(path)
    sections = {
        "model": _model_keys(model, weights, path.parent),
        "input": {"path": _from_folder(input, path.parent)},
        "output": {"path": f"{results}.zarr/prediction"},
    }
    sections = read_config(sections, overrides).data
    sections |= {key: as_mapping(sections.get(key)) for key in ("input", "output")}
    if not all(isinstance(sections.get(key), dict) for key in ("model", "input", "output")):
        raise ConfigError("`init` writes one model, input and output. Add others to its file.")
    try:
        lines = list(_lines(Draft(sections), path, results))
    except RefusedError as error:
        raise type(error)(f"{error}\n{_advice(error, model, input)}") from error
    text = "\n".join([*_HEADER, *lines, *_FOOTER * ("workers" not in sections), ""])
    parse_yaml(text, str(path))  # a file's name may be in no encoding
    _create(path, text)
    if not os.path.lexists(schema := path.with_name(SCHEMA_FILE)):
        _create(schema, json.dumps(json_schema(), indent=2) + "\n")
    return text


def _lines(draft: Draft, path: Path, results: str) -> Iterator[str]:
    from blockpredict.tools.init.guessing import Guesser  # torch takes seconds to import

    guesser = Guesser(draft, path)
    guesser.complete()
    draft, output = guesser.draft, guesser.draft.sections["output"]
    formats = "A zarr array. A name such as result.tif or result.nii.gz gives that kind of file."
    is_default = output["path"] == f"{results}.zarr/prediction"
    if not guesser.model.recipe.diameter:
        draft.comments |= {"output.path": formats} if is_default else {}
        yield from draft.lines()
        return
    # Cellpose's net gives flows, of which a second step makes the cells.
    cells = Draft(
        {"segment": {"method": "flows"}, "input": f"{results}.zarr/flows", "output": output}
    )
    draft.sections["output"] = cells.sections["input"]
    if is_default:
        output |= {"path": f"{results}.zarr/cells", "table": f"{results}.csv"}
    if "input.channels" in draft.comments:
        draft.comments["input.channels"] += " First give the one to segment, then any of nuclei."
    if guesser.info.shape[0] > 1 and not draft.has("model.planes"):
        question = (
            "cells are found in each section, and linked if their IoU is above this. For 3D flows, "
            "remove it, and add `planes: [yx, zx, zy]` to the model."
        )
        cells.guess("segment.stitch", 0.25, question)
    own = ("model", "input", "output")
    top = {key: draft.sections.pop(key) for key in list(draft.sections) if key not in own}
    yield from Draft(top).lines()
    yield "steps:"
    yield from indented(["flows:", *indented(list(draft.lines()))])
    yield from indented(["cells:", *indented(list(cells.lines()))])


def _model_keys(model: str, weights: Sequence[str], folder: Path) -> dict[str, Any]:
    source, _, name = model.rpartition(":")
    if model.endswith(".py"):
        raise ModelError(
            f"Name the class or function that builds the net, as in {model}:{_last_name(model)}."
        )
    is_factory = source and all(map(str.isidentifier, name.split(".")))
    if not is_factory or os.path.lexists(model):
        if weights:
            raise ModelError(
                "--weights is for a net's class, such as net.py:Net. Give that as MODEL."
            )
        return {"file": _from_folder(model, folder)}
    files = [_from_folder(each, folder) for each in weights]
    source = _from_folder(source, folder) if source.endswith(".py") else source
    given = {"weights": files if len(files) > 1 else files[0]} if files else {}
    return {"factory": f"{source}:{name}", **given}


def _last_name(file: str) -> str:
    """Return the last class in a file, which is usually the whole net."""
    try:
        body = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        body = []
    return next((node.name for node in reversed(body) if isinstance(node, ast.ClassDef)), "Net")


def _from_folder(typed: str, folder: Path) -> str:
    """Return a path from the command line as a config in this folder must spell it."""
    if is_url(typed):
        return typed
    path = Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111 (Path's raises on ~unknown)
    text = str(path.relative_to(folder) if path.is_relative_to(folder) else path)
    return text if text[0].isalnum() or text[0] in "./" else f"./{text}"  # not `~` or `$`


def _free_name(config: Path) -> str:
    """Return a name for the results that nothing beside the config has."""
    stem = "results" if config.stem == "config" else f"{config.stem}-results"
    names = (f"{stem}-{n}" if n > 1 else stem for n in itertools.count(1))
    taken = {
        path.name.removesuffix(".zarr").removesuffix(".csv") for path in config.parent.iterdir()
    }
    return _from_folder(
        str(config.with_name(next(n for n in names if n not in taken))), config.parent
    )


def _advice(error: RefusedError, model: str, input: str) -> str:
    """Say how to give `init` the keys that a refusal names."""
    keys = set(re.findall(r"`model\.(\w+)", str(error)))
    if keys == {"weights", "factory"} and os.path.lexists(model):
        words = ["net.py:Net", input, "--weights", model]
        return f"For `init`, that is: blockpredict init {shlex.join(words)}"
    weights = "a checkpoint as --weights PATH, and " * ("weights" in keys)
    key = "model.args.NAME" if "args" in keys else "KEY.PATH"
    return f"No config was written. `init` takes {weights}a key as --set {key}=VALUE."


def _create(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise RefusedError(f"Can't write {path}: {error.strerror}. Change -o.") from error

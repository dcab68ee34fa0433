"""Writes docs/reference/ from the code. Run it as `python -m scripts.reference`."""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

import blockpredict
from blockpredict import config, tables
from blockpredict.cli.commands import cli
from blockpredict.config.descriptions import attribute_docstrings, descriptions, keys_of
from blockpredict.config.templates import KEYS_OF_MANY_JOBS
from blockpredict.jobs import settings
from blockpredict.tasks.segment.table.setting import TableConfig
from blockpredict.tools.status import Status
from blockpredict.tools.summary import OutputSummary, VolumeSummary

ROOT = Path(__file__).parent.parent
_NOTICE = "<!-- Written by scripts/reference.py from the code's docstrings. Edit those. -->"
_GUIDES = {
    "model": "[My own net](../guides/my-net.md) and [nnU-Net](../guides/nnunet.md)",
    "segment": "[Segmenting](../guides/segmenting.md), [Cells](../guides/cells.md) and "
    "[Neurons](../guides/neurons.md)",
    "workers": "[A cluster](../guides/cluster.md)",
    **dict.fromkeys(("input", "output", "mask"), "[My files](../guides/my-files.md)"),
    **dict.fromkeys(
        ("preview", "view", "verify", "score"), "[Checking a result](../guides/checking.md)"
    ),
    "tune": "[Making it faster](../guides/faster.md)",
}
_JSON_FIELDS = {
    "plan": "`--json` prints the fields of a [`PlanSummary`](python.md#plansummary).",
    "score": "`--json` prints the fields of a [`JobScore`](python.md#jobscore).",
    "status": "`--json` prints these fields:\n\n"
    + str(inspect.getdoc(Status.as_json)).partition("\n\n")[2],
}
_PYTHON_EXAMPLE = """\
```python
import numpy as np
import torch

import blockpredict

config = {
    "model": {"factory": "unet.py:UNet", "weights": "unet.safetensors", "activation": "sigmoid"},
    "input": "cells.zarr/raw",
    "output": "from_python.zarr/corner",
    "roi": {"offset": [0, 0, 0], "shape": [32, 64, 64], "units": "voxels"},
}
print(blockpredict.plan(config).exact)
(output,) = blockpredict.run(config, progress=True)
print(output.array.shape, output.voxel_size, output.offset)

net = torch.nn.Conv3d(1, 3, 3)
raw = np.random.default_rng(0).integers(0, 256, (20, 100, 100), dtype=np.uint8)
output = blockpredict.predict(net, raw, "from_python.zarr/live", activation="sigmoid")
print(output.array.shape)  # (3, 20, 100, 100)
```"""


def sections() -> dict[str, type[config.Section]]:
    """Return the config's sections by their headings. A part of one is indented."""
    return {
        "`model`": config.ModelConfig,
        "`input`": config.InputConfig,
        " `input.normalize`": config.NormalizeConfig,
        "`output`": config.OutputConfig,
        " `output.table`": TableConfig,
        " A volume of a table": config.MeasuredConfig,
        "`segment`": config.SegmentConfig,
        **{f" `method: {n}`": tables.load(row).Settings for n, row in tables.METHODS.items()},
        "`roi`": config.RoiConfig,
        "`mask`": config.MaskConfig,
        "`blocks`": config.BlocksConfig,
        "`workers`": config.WorkersConfig,
    }


def config_page() -> Iterator[str]:
    yield "# Config"
    yield "```yaml\nmodel: {file: unet.pt2}\ninput: raw.zarr/raw\noutput: result.zarr/affs\n```"
    yield _doc(config.Config)
    yield (
        "[`init`](commands.md#init) writes a first config, `plan` checks one, and "
        "[`--set`](commands.md#common-options) overrides a key. In the tables, a key with no "
        "default is chosen automatically, or not used."
    )
    yield "## Top level"
    many = [(f"`{key}`", "", text) for key, text in KEYS_OF_MANY_JOBS.items()]
    yield _table(("Key", "Default", "Meaning"), [*_key_rows(config.Config), *many])
    yield "For the last two, see [Many volumes](../guides/many-volumes.md)."
    for heading, section in sections().items():
        yield f"###{heading}" if heading[0] == " " else f"## {heading}"
        yield _doc(section) + _guide(heading.strip("`"))
        rows = _key_rows(section)
        for base, name in ((config.VolumeConfig, "input"), (config.SegmentConfig, "segment")):
            if issubclass(section, base) and section is not (first := sections()[f"`{name}`"]):
                shared = [row for row in rows if row in _key_rows(first)]
                rows = [row for row in rows if row not in shared]
                if name == "input":
                    yield f"It takes {', '.join(row[0] for row in shared)} as an input does."
        yield _table(("Key", "Default", "Meaning"), rows)
    yield "## Changing a config between runs"
    free = settings.FREE_KEYS | {f"output.{key}" for key in tables.EXTRA_STAGES}
    yield f"These may change before a resume: {', '.join(f'`{key}`' for key in sorted(free))}."
    yield _doc(settings).partition("\n\n")[2]
    yield "## Examples"
    yield "These are in the repository's `configs` folder."
    examples = []
    for path in sorted((ROOT / "configs").glob("*.yaml")):
        comment = re.sub(r"(^|\n)# ?", " ", re.split(r"\n(?!#)", path.read_text("utf-8"))[0])
        examples.append((f"`{path.name}`", re.split(r"(?<=\.) ", comment)[0]))
    yield _table(("File", "Shows"), examples)


def _key_rows(section: type[config.Section]) -> list[tuple[str, str, str]]:
    texts = descriptions(section)
    return [
        (f"`{field.alias or name}`", _default(field), texts[field.alias or name])
        for name, field in keys_of(section).items()
    ]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    is_plain = isinstance(field.default, str | int | float)
    return "`{}`".format(json.dumps(field.default).strip('"')) if is_plain else ""


def commands_page() -> Iterator[str]:
    root = click.Context(cli, info_name="blockpredict")
    commands = dict(sorted(cli.commands.items()))
    yield "# Commands"
    yield _table(
        ("Command", "Does"),
        [(f"[`{name}`](#{name})", _help(each).split("\n")[0]) for name, each in commands.items()],
    )
    yield "## Exit codes"
    codes = re.findall(r"(?m)^(\d.*?)  +(.*)", _help(cli))
    yield _table(("Code", "Meaning"), codes)
    yield "## Common options"
    yield "Every command that takes a `CONFIG` takes these."
    common = _options(cli.commands["cancel"], root)
    yield _table(("Option", "Meaning"), common)
    for name, command in commands.items():
        context = click.Context(command, root, name)
        yield f"## {name}"
        yield f"```text\nblockpredict {name} {' '.join(command.collect_usage_pieces(context))}\n```"
        yield _help(command)
        yield ((command.epilog or "") + _guide(name)).strip()
        options = _options(command, context)
        own = [row for row in options if row not in common or common[-1] not in options]
        yield _table(("Option", "Meaning"), own)
        yield _JSON_FIELDS.get(name, "")


def _help(command: click.Command) -> str:
    """Return its help, with the lines that click does not wrap as code."""
    text = inspect.cleandoc(command.help or "")
    return re.sub(r"(?s)\x08\n(.*?)(?=\n\n|\Z)", r"```text\n\1\n```", text)


def _options(command: click.Command, context: click.Context) -> list[tuple[str, str]]:
    options = (each for each in command.params if isinstance(each, click.Option))
    records = filter(None, (option.get_help_record(context) for option in options))
    return [
        (f"`{usage}`", re.sub(r"\[(?:default: ([^;\]]*))?[^\]]*\]$", _as_default, text))
        for usage, text in records
    ]


def _as_default(remarks: re.Match[str]) -> str:
    return f"By default `{remarks[1]}`." if remarks[1] else ""


def python_page() -> Iterator[str]:
    public = {name: getattr(blockpredict, name) for name in blockpredict.__all__}
    errors = [e for e in public.values() if inspect.isclass(e) and issubclass(e, Exception)]
    yield "# Python"
    yield "This example runs in the folder that `blockpredict demo` makes."
    yield _PYTHON_EXAMPLE
    yield _doc(blockpredict).partition("\n\n")[2]
    for function in filter(inspect.isfunction, public.values()):
        yield f"## {function.__name__}"
        yield f"```text\n{_signature(function)}\n```"
        yield _doc(function)
    yield "## Results"
    skipped = {*errors, blockpredict.Config}
    kinds = [each for each in public.values() if inspect.isclass(each) and each not in skipped]
    for kind in sorted([*kinds, VolumeSummary, OutputSummary], key=_place_in_source):
        yield from _class(kind, kinds)
    yield "## Errors"
    errors.sort(key=lambda error: [base.__name__ for base in reversed(error.__mro__)])
    rows = [(f"`{e.__name__}`", f"`{e.__mro__[1].__name__}`", _doc(e)) for e in errors]
    yield _table(("Error", "Base", "Meaning"), rows)


def _place_in_source(kind: type) -> tuple[str, int]:
    return kind.__module__, inspect.getsourcelines(kind)[1]


def _signature(function: Callable[..., Any]) -> str:
    """Return it without types."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return click.wrap_text(f"blockpredict.{function.__name__}{text}", 80, subsequent_indent="    ")


def _class(kind: type, public: Iterable[Any]) -> Iterator[str]:
    base = kind.__mro__[1]
    link = f"[`{base.__name__}`](#{base.__name__.lower()})"
    yield f"### {kind.__name__}"
    yield _doc(kind) + (f" It adds to {link}." if base in public else "")
    texts = dict(attribute_docstrings(kind))
    hidden = {name for name, field in getattr(kind, "model_fields", {}).items() if field.exclude}
    plain = [n for n in inspect.get_annotations(kind) if n not in {*texts, *hidden} and n[0] != "_"]
    if dataclasses.is_dataclass(kind):
        for name, member in vars(kind).items():
            if name[0] != "_" and isinstance(member, property):
                texts[name] = _doc(member)
            elif name[0] != "_" and inspect.isfunction(member):
                texts[f"{name}()"] = _doc(member)
    yield _table(("Attribute", "Meaning"), [(f"`{name}`", text) for name, text in texts.items()])
    yield f"It also has {', '.join(f'`{name}`' for name in plain)}." if plain else ""


def _doc(thing: Any) -> str:
    return inspect.getdoc(thing) or ""


def _guide(name: str) -> str:
    return f"\n\nSee {_GUIDES[name]}." if name in _GUIDES else ""


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows] if rows else []
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def pages() -> dict[Path, str]:
    """Return the text of each page."""
    parts = {"config": config_page(), "commands": commands_page(), "python": python_page()}
    return {
        ROOT / f"docs/reference/{name}.md": "\n\n".join([*filter(None, own), _NOTICE]) + "\n"
        for name, own in parts.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

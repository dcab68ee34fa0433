"""docs/config.md and configs/ stay in step with the schema."""

import re
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel

from blockpredict.config import Config
from blockpredict.config.loading import config_fields, load_config
from blockpredict.config.yaml_text import parse_yaml
from tests.many_jobs.examples import jobs_of

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/config.md").read_text(encoding="utf-8")
EXAMPLES = sorted((ROOT / "configs").glob("*.yaml"))
FIELDS = dict(config_fields())


def documented():
    """{dotted key: (default, meaning)}, from the tables under each section's heading."""
    rows = {}
    for heading, text in re.findall(
        r"^## (`\w+`|Top level)\n(.*?)(?=^## )", REFERENCE, re.M | re.S
    ):
        prefix = "" if heading == "Top level" else heading.strip("`") + "."
        for keys, default, meaning in re.findall(r"^\| (`.*?`) \|(.*?)\| (.*) \|$", text, re.M):
            for key in re.findall("`(.*?)`", keys):
                rows[prefix + key] = default.strip(" `"), meaning
    return rows


def choices(annotation):
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(arguments)
    return [choice for argument in arguments for choice in choices(argument)]


def test_the_reference_has_every_key_and_no_other():
    assert documented().keys() == FIELDS.keys()
    assert set(Config.model_fields) < FIELDS.keys()


@pytest.mark.parametrize("key", FIELDS)
def test_the_reference_gives_the_default_and_the_choices(key):
    field, (default, meaning) = FIELDS[key], documented()[key]
    if field.is_required():
        assert default == "required"
    elif field.default in (None, (), {}) or isinstance(field.default, BaseModel):
        assert default == ""
    else:
        value = parse_yaml(default, key)[0]
        assert (tuple(value) if isinstance(value, list) else value) == field.default
    assert [c for c in choices(field.annotation) if c != default and f"`{c}`" not in meaning] == []


def test_the_reference_lists_every_example():
    assert sorted(re.findall(r"\(\.\./configs/(.*?)\)", REFERENCE)) == [e.name for e in EXAMPLES]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_valid(example):
    settings = parse_yaml(example.read_bytes(), example.name)[0]
    is_many = {"for_each", "steps"} & set(settings)
    config = jobs_of(settings).selected[0].config if is_many else load_config(example)
    assert config.run_folder.is_absolute()
    assert example.read_text(encoding="utf-8").startswith("# ")

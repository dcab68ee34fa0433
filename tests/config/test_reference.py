"""docs/reference/ and configs/ stay in step with the code."""

import typing

import pytest

from blockpredict import tables
from blockpredict.config import Config, SegmentConfig
from blockpredict.config.descriptions import descriptions, keys_of
from blockpredict.config.loading import config_fields, load_config
from blockpredict.config.yaml_text import parse_yaml
from scripts.reference import ROOT, pages, sections
from tests.many_jobs.examples import jobs_of

EXAMPLES = sorted((ROOT / "configs").glob("*.yaml"))


def choices(annotation):
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(arguments)
    return [choice for argument in arguments for choice in choices(argument)]


def test_the_committed_pages_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text("utf-8") != text]
    assert not stale, "run `python -m scripts.reference`"


def test_every_key_is_described_with_its_choices():
    described = set()
    for section in (Config, *sections().values()):
        for key, field in zip(descriptions(section), keys_of(section).values(), strict=True):
            text = descriptions(section)[key]
            assert text.endswith("."), (section, key)
            assert [c for c in choices(field.annotation) if f"`{c}`" not in text] == [], key
            described.add(key)
    assert described == {key.rpartition(".")[2] for key, _ in config_fields()}
    assert all(f"`{name}`" in descriptions(SegmentConfig)["method"] for name in tables.METHODS)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_valid(example):
    settings = parse_yaml(example.read_bytes(), example.name)[0]
    is_many = {"for_each", "steps"} & set(settings)
    config = jobs_of(settings).selected[0].config if is_many else load_config(example)
    assert config.run_folder.is_absolute()
    assert example.read_text(encoding="utf-8").startswith("# ")

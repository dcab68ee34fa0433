"""The JSON Schema takes what users type, and marks their slips."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from blockpredict.cli import invoke
from blockpredict.config.json_schema import json_schema
from blockpredict.config.loading import load_config
from blockpredict.config.yaml_text import parse_yaml
from blockpredict.errors import ConfigError

ROOT = Path(__file__).parents[2]
LEAST = {"model": {"file": "unet.pt2"}, "input": "raw.zarr", "output": "out.zarr"}


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft7Validator(json_schema())


def with_least(text):
    own = parse_yaml(text, "text")[0]
    return {k: v for k, v in LEAST.items() if k != "model" or "segment" not in own} | own


def test_the_command_prints_a_valid_schema_with_descriptions(capsys):
    assert invoke(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft7Validator.check_schema(schema)
    for section in (schema, *schema["definitions"].values()):
        assert all(key["description"] for key in section.get("properties", {}).values())


def test_every_example_is_valid_until_one_of_its_keys_is_misspelt(validator):
    for path in [*ROOT.glob("configs/*.yaml"), *ROOT.glob("blockpredict/tools/demo/**/*.yaml")]:
        text = path.read_text("utf-8")
        validator.validate(parse_yaml(text, path.name)[0])
        for key in re.finditer(r"\b(path|file|method|dtype|launcher|threshold):", text):
            if not re.search(r"(#|args|for_each).*$", text[: key.start()].rpartition("\n")[2]):
                slip = parse_yaml(f"{text[: key.start()]}x{text[key.start() :]}", path.name)[0]
                assert not validator.is_valid(slip), (path.name, key)


@pytest.mark.parametrize(
    "text",
    [
        "model: {factory: 'net.py:Net', weights: a.pt, args: , flips: yx, planes: yx, axes: xyz}",
        "model: {file: net, folds: all, vectors: {y: 0, x: [1]}}",
        "input: [a.tif, {path: [b.tif, c.tif], channels: 1, axes: zyx, time: all}]",
        "input: {path: a.tif, replace_sections: {24: 23}, normalize: {from: [0, 9], to: [0, 1]}}",
        "{mask: m.tif, blocks: , roi: null, workers: {time: '1-00:00:00', memory: 32GB}}",
        "{segment: {method: flows, steps: 300, memory: 100kB}, output: {table: cells.csv}}",
        "{segment: {method: labels}, output: {path: a.zarr, meshes: b, table: null}}",
        "{segment: {method: peaks}, output: {table: {path: a.csv, intensity: {488: [a, b]}}}}",
    ],
)
def test_it_takes_the_short_forms_that_the_program_does(validator, text):
    assert load_config(with_least(text))
    validator.validate(with_least(text))


@pytest.mark.parametrize(
    "text",
    [
        "inptu: raw.zarr",
        "model: {file: a, activation: relu}",
        "model: {file: a, overlap: 1}",
        "model: {file: a, input_shape: [64]}",
        "model: {file: a, compile: 3}",
        "model: {factory: net.py}",
        "input: {path: a, normalize: {percentile: [1, 99]}}",
        "input: {path: a, channels: [-1]}",
        "input: {path: a, replace_sections: {last: 1}}",
        "output: [{path: a, levels: many}]",
        "roi: {offset: [0, 0], shape: [9, 9]}",
        "workers: {launcher: pbs}",
        "workers: {time: '4:00'}",
        "workers: {memory: 32}",
        "workers: {count: '{count}'}",
        "segment: {threshold: 0.5}",
        "segment: {method: watershed}",
        "segment: {method: components, smooth: 2}",
        "segment: {method: seeded, steps: 300}",
        "segment: {method: labels, threshold: 0.3}",
        "{segment: {method: labels}, output: {table: {path: a.csv, within: {b: {paht: c}}}}}",
    ],
)
def test_it_refuses_what_the_program_does(validator, text):
    with pytest.raises(ConfigError):
        load_config(with_least(text))
    assert not validator.is_valid(with_least(text))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("steps: {a: {segment: {threshold: '{t}'}, blocks: {shape: [8, '{n}', '{n}']}}}", True),
        ("{segment: {method: '{m}'}, for_each: [{m: peaks}], steps: {a: {mask: null}}}", True),
        ("steps: {a: {segment: {treshold: '{t}'}}}", False),
        ("steps: {a: {segment: {threshold: t}}}", False),
        ("steps: {a: {steps: {b: {}}}}", False),
        ("{for_each: {crop: all}, steps: {a: {}}}", False),
        ("{for_each: {crop: found}, model: {file: a}, input: '{crop}.tif'}", False),
    ],
)
def test_steps_may_lack_keys_and_have_placeholders(validator, text, is_valid):
    assert validator.is_valid(parse_yaml(text, "text")[0]) == is_valid

"""A config as people type it gives the clean file's result, or a message with the line."""

import json
from pathlib import Path

import pytest

from blockpredict.config.loading import load_config
from blockpredict.config.quantities import parse_duration, parse_memory
from blockpredict.errors import ConfigError

LEAST = "model: {file: unet.pt2}\ninput: raw.zarr/raw\noutput: out.zarr/affs\n"
CLEAN = """\
model:
  factory: unet.py:UNet
  args: {epsilon: 0.001}
input: données/𠮷.zarr/raw
output:
  path: out.zarr/affs
workers:
  time: "4:00:00"
"""
DATA = {
    "model": {"factory": "unet.py:UNet", "args": {"epsilon": 0.001}},
    "input": "données/𠮷.zarr/raw",
    "output": {"path": "out.zarr/affs"},
    "workers": {"time": "4:00:00"},
}


@pytest.fixture
def load(tmp_path):
    def from_text(text, *overrides):
        file = tmp_path / "job.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(file, overrides)

    return from_text


SPELLINGS = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "trailing slashes": CLEAN.replace("/raw", "/raw/").replace("/affs", "/affs//"),
    "dots": CLEAN.replace("out.zarr", "./logs/../out.zarr"),
    "exponent": CLEAN.replace("0.001", "1e-3"),
    "bare clock": CLEAN.replace('"', ""),
    "tab after a colon": CLEAN.replace(": ", ":\t"),
    "tab before a comment": CLEAN.replace("\n", "\t# why\n\t\n"),
    "section commented out": CLEAN + "blocks:\n#  retries: 5\nmask:\n",
    "document marks": f"---\n{CLEAN}...\n",
    "lists of one": CLEAN.replace("input: ", "input:\n- ").replace("  path", "- path"),
    "number in quotes": CLEAN + "blocks: {retries: '2'}",
    "JSON": json.dumps(DATA, separators=(",", ":")),
    "JSON with tabs": json.dumps(DATA, indent="\t", ensure_ascii=False),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_the_clean_config(load, tmp_path, name):
    config = load(SPELLINGS[name])
    assert config == load(CLEAN)
    assert config.input[0].path == f"{tmp_path}/données/𠮷.zarr/raw"
    assert config.model.args == {"epsilon": 0.001}
    assert parse_duration(config.workers.time) == 4 * 3600


def test_paths_start_at_home_or_at_the_config(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = load("model: {factory: ~/u.py:U}\ninput: s3://b/raw/\noutput: 2024-05-01")
    assert config.model.factory == "/home/me/u.py:U"
    assert config.input[0].path == "s3://b/raw"
    assert config.output[0].path == f"{tmp_path}/2024-05-01"


@pytest.mark.parametrize(("stored", "typed"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_an_accent_finds_its_folder_however_it_is_composed(load, tmp_path, stored, typed):
    (tmp_path / stored).mkdir()
    assert Path(load(LEAST + f"mask: {typed}/new").mask.path).parent.is_dir()


def test_axes_may_be_one_word(load):
    assert load(LEAST + "mask: {path: m, axes: zyx}").mask.axes == ("z", "y", "x")


@pytest.mark.parametrize(
    ("addition", "line", "words"),
    [
        ("input: other", 4, "`input` is repeated; it is on line 2"),
        ("blocks:\n  <<: {retries: 1}\n  timeout: 1h\n  timeout: 2h", 7, "`timeout` is repeated"),
        ("worker: {}", 4, "Did you mean `workers`?"),
        ("workers:\n  cpus: 2\n  Count: 2", 6, "`workers.Count`. Did you mean `count`?"),
        ("dtype: uint8", 4, "Did you mean `output.dtype`?"),
        ("workers: {count:4}", 4, "a space after the colon"),
        ("blocks: {1: 2}", 4, "The keys here are: shape, retries, timeout"),
        ("blocks:\n\u00a0\u00a0retries: 1", 5, "invisible character"),
        ("blocks:\u00a0\n  retries: 1", 5, "Line 4 has a no-break space"),
        ("```", 4, "a comment starts with #"),
        ("blocks:\n\tretries: 1", 5, "Indent with spaces"),
        ("blocks:\n  retries: true", 5, "can't be true or false"),
        ("blocks:\n  shape: [8, true, 8]", 5, "can't be true or false"),
        ("blocks:\n  shape:\n  - 8\n  - many\n  - 8", 7, "'many'. It should be a whole number"),
        ("blocks:\n  shape: 8, 8, 8", 5, "square brackets"),
        ("blocks:\n  shape: [8, 0, 8]", 5, "greater than 0"),
        ("blocks:\n  retries:", 5, "blocks.retries has no value"),
        ("mask: {path: m, voxel_size: [4nm, 4, 4]}", 4, "with no unit"),
        ("mask: {path: m, offset: [.nan, 4, 4]}", 4, "finite"),
        ("workers:\n  time: 4:00", 5, "minutes to SLURM and hours to LSF"),
        ("workers:\n  time: 240", 5, "with its unit"),
        ("workers:\n  memory: 32", 5, "such as 32GB"),
        ("workers:\n  account: 0123", 5, "put it in quotes"),
        ("workers:\n  launcher: sge", 5, "'local', 'slurm', 'lsf' or 'none'"),
        ("roi: {offset: [0, 0, 0], shape: [1, 1, 1]}", 4, "`units: voxels` or `units: world`"),
        ("run_dir: $SCRATCH/run", 4, "shell variable"),
        ("run_dir: \u201crun\u201d", 4, "curly quotes"),
        ("run_dir: " + "x" * 300, 4, "over 255 bytes"),
        ('run_dir: "C:\\data"', 4, "single quotes"),
        ("run_dir: !!python/name:os.getcwd", 4, "tag"),
        ("blocks: {shape: [1, 2\nworkers: {}", 5, "starts on line 4"),
    ],
)
def test_a_fault_is_named_with_its_line(load, addition, line, words):
    with pytest.raises(ConfigError) as refusal:
        load(LEAST + addition)
    assert f"job.yaml, line {line}: " in str(refusal.value)
    assert words in str(refusal.value)


def alias_bomb(item):
    rows = [f"k{n}: &k{n} {item.format(', '.join([f'*k{n - 1}'] * 9))}" for n in range(1, 12)]
    return "\n".join(["k0: &k0 {a: 1}", *rows])


UNREADABLE = {
    "large": (LEAST + "#" * 1_000_000, "over 1 MB"),
    "aliases": (alias_bomb("[{}]"), "over 10,000 values"),
    "merges": (alias_bomb("{{<<: [{}]}}"), "over 10,000 values"),
    "cycle": ("a: &a [*a]", "32 levels"),
    "deep": ("[" * 400_000, "32 levels"),
    "Latin-1": (CLEAN.encode("latin-1", "replace"), "Save it as UTF-8"),
    "empty": ("", "must be a mapping"),
    "bad tag": ("a: !!bool maybe", "can't read"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_is_no_config_is_refused(load, name):
    text, words = UNREADABLE[name]
    with pytest.raises(ConfigError, match=words):
        load(text)


@pytest.mark.parametrize(
    ("override", "same_as"),
    [
        ("workers.count=4", "workers: {count: 4}"),
        ("workers.time=4:00:00", "workers: {time: '4:00:00'}"),
        ("workers.account=0123", "workers: {account: '0123'}"),
        ("workers.setup=echo a: b # c", "workers: {setup: ['echo a: b # c']}"),
        ("workers.extra_args=[--a=b, -c]", "workers: {extra_args: ['--a=b', '-c']}"),
        ("blocks.shape=[1,2,3]", "blocks: {shape: [1, 2, 3]}"),
        ("blocks={retries: 0}", "blocks: {retries: 0}"),
        ("mask=a #1: b=c", "mask: 'a #1: b=c'"),
        ("mask.path=2024", "mask: '2024'"),
        ("run_dir=null", ""),
    ],
)
def test_set_equals_the_same_key_in_the_file(load, override, same_as):
    assert load(LEAST, override) == load(LEAST + same_as)


def test_set_reaches_into_short_forms_and_lists(load, tmp_path):
    assert load(LEAST, "output.dtype=uint8") == load(LEAST, "output.0.dtype=uint8")
    config = load(LEAST, "output=[a, b]", "output.1.dtype=uint8", "output.0=c #1")
    assert [(o.path, o.dtype) for o in config.output] == [
        (f"{tmp_path}/c #1", None),
        (f"{tmp_path}/b", "uint8"),
    ]
    config = load(LEAST, "input.normalize=zscore", "input.normalize.percentiles=[1, 99]")
    assert config.input[0].normalize.percentiles == (1, 99)


def test_set_changes_one_use_of_an_alias(load):
    text = "model: {file: m}\ninput: [&a {path: a}, *a]\noutput: o"
    assert [i.pad for i in load(text, "input.1.pad=edge").input] == ["zeros", "edge"]


def test_set_null_restores_the_default_but_is_none_for_the_factory(load):
    config = load(CLEAN + "blocks: {retries: 9}", "blocks.retries=null", "model.args.epsilon=null")
    assert (config.blocks.retries, config.model.args) == (2, {"epsilon": None})


def test_set_takes_a_section_number_for_a_key(load):
    assert load(LEAST, "input.replace_sections.24=22").input[0].replacements == {24: 22}
    text = "model: {file: m}\ninput: {path: a, replace_sections: {0: 1, '5': 4, 7: 6}}\noutput: o"
    config = load(text, "input.replace_sections.5=3", "input.0.replace_sections.0=null")
    assert config.input[0].replacements == {5: 3, 7: 6}


def test_arguments_of_the_factory_are_not_taken_for_paths(load):
    config = load(CLEAN, "model.args.input=1", "model.args.weights=false")
    assert config.model.args == {"epsilon": 0.001, "input": 1, "weights": False}


def test_a_loaded_config_takes_overrides_too(load):
    assert load_config(load(CLEAN), ["workers.count=3"]) == load(CLEAN, "workers.count=3")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("workers.count", "key.path=value"),
        ("roi=", "key.path=value"),
        ("workers..count=1", "key.path=value"),
        ("workers.cout=1", "Did you mean `count`?"),
        ("workers.cout=null", "Did you mean `count`?"),
        ("output.dtype=int3", "'float32'"),
        ("output.1.dtype=uint8", "a list of 1"),
        ("blocks={retries: no}", "whole number"),
        ("blocks.shape=[1,", "expected"),
        ("roi.offset=[0, 0, 0]", "roi.shape is missing"),
        ("output=s3://bucket/out.zarr", "needs `run_dir`"),
    ],
)
def test_a_fault_in_set_is_laid_at_its_door(load, override, words):
    with pytest.raises(ConfigError, match=r"^--set") as refusal:
        load(LEAST, override)
    assert words in str(refusal.value)
    assert ", line" not in str(refusal.value).replace("--set blocks.shape, line", "")


def test_a_fault_in_the_file_is_not_blamed_on_set(load):
    text = "model: {file: m.pt2}\ninput: in.zarr\noutput: {path: out.zarr, levels: 2}\n"
    with pytest.raises(ConfigError, match="line 3: output has `levels: 2`"):
        load(text, "output.dtype=uint8")


@pytest.mark.parametrize(
    ("text", "seconds"), [("90m", 5400), ("1h 30min", 5400), ("1-00:00:30", 86430), ("1.5H", 5400)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(("text", "mebibytes"), [("32GB", 32768), ("1.5 GiB", 1536), ("500M", 500)])
def test_memory(text, mebibytes):
    assert parse_memory(text) == mebibytes

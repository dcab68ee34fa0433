"""A missing extra is named with a command that suits the way blockpredict was installed."""

import importlib.metadata
import json
import shlex
import sys

import pytest

from blockpredict.errors import MissingExtraError, import_extra

PIP = [sys.executable, "-m", "pip", "install"]
UV = ["uv", "pip", "install", "--python", sys.executable]
GIT = {"url": "https://host/x.git", "vcs_info": {"vcs": "git", "commit_id": "c0ffee"}}
CLONE = {"url": "file://{tmp}/my%20clone"}
INSTALLS = {
    "editable": (CLONE | {"dir_info": {"editable": True}}, [*PIP, "-e", "{tmp}/my clone[view]"]),
    "folder": (CLONE | {"dir_info": {}}, [*PIP, "{tmp}/my clone[view]"]),
    "git": (GIT, [*PIP, "blockpredict[view] @ git+https://host/x.git@c0ffee"]),
    "url": ({"url": "https://host/x.whl"}, [*PIP, "blockpredict[view] @ https://host/x.whl"]),
    "deleted wheel": ({"url": "file://{tmp}/gone.whl"}, [*PIP, "blockpredict[view]==9.9"]),
    "uv, from an index": (None, [*UV, "blockpredict[view]==9.9"]),
}


@pytest.mark.parametrize(("origin", "command"), INSTALLS.values(), ids=INSTALLS)
def test_the_command_for_a_missing_extra(tmp_path, monkeypatch, origin, command):
    (tmp_path / "my clone").mkdir()
    (tmp_path / "METADATA").write_text("Name: blockpredict\nVersion: 9.9\n")
    (tmp_path / "INSTALLER").write_text("uv" if command[0] == "uv" else "pip\n")
    if origin:
        text = json.dumps(origin).replace("{tmp}", str(tmp_path))
        (tmp_path / "direct_url.json").write_text(text)
    installed = importlib.metadata.Distribution.at(tmp_path)
    monkeypatch.setattr(importlib.metadata, "distribution", lambda _: installed)
    with pytest.raises(MissingExtraError, match="`view` extra") as caught:
        import_extra("no_such_module", "view")
    said = shlex.split(str(caught.value).splitlines()[-1])
    assert said == [word.format(tmp=tmp_path) for word in command]

import os

import pytest

from blockpredict.storage import listing
from blockpredict.storage.listing import Listing

NAMES = ("a/0", "b/0", os.fsdecode(b"caf\xe9"))


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_FINE_TICK_NS", -1)
    monkeypatch.setattr(listing, "_COARSE_TICK_NS", -1)
    for name in (*NAMES, ".run/log"):
        (tmp_path / "root" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "root" / name).write_text("x")
    return tmp_path / "root"


def paths(differences):
    return {path for _, path in differences}


def test_it_has_every_file_once_and_survives_storing(root, tmp_path):
    (root / "a/up").symlink_to(root)
    (root / "broken").symlink_to("nowhere")
    found = Listing.of([str(root), str(root / "a/0"), str(root / "absent")])
    assert found.differences(Listing()) == {*((0, name) for name in NAMES), (1, "")}
    found.write(tmp_path / "listing")
    stored = Listing.read(tmp_path / "listing")
    assert (stored.names, stored.digest) == (found.names, found.digest)
    (tmp_path / "listing").write_bytes((tmp_path / "listing").read_bytes()[:-9])
    assert Listing.read(tmp_path / "listing") is None


def test_swapped_folders_and_added_or_lost_files_differ(root):
    before = Listing.of([str(root)])
    assert Listing.of([str(root)]).differences(before) == set()
    for old, new in ("ac", "ba", "cb", (NAMES[2], "new")):
        (root / old).rename(root / new)
    assert paths(Listing.of([str(root)]).differences(before)) == {*NAMES, "new"}


def test_a_young_file_proves_nothing(root, monkeypatch):
    monkeypatch.setattr(listing, "_FINE_TICK_NS", 10**15)
    monkeypatch.setattr(listing, "_COARSE_TICK_NS", 10**15)
    found = Listing.of([str(root)], {0: ["a/0", "absent"]})
    assert found.digest is None and paths(found.differences(found)) == {"a/0"}


def test_progress_is_counted(root, monkeypatch):
    monkeypatch.setattr(listing, "_FILES_PER_REPORT", 1)
    Listing.of([str(root)], counted=(counts := []).append)
    assert counts == [1, 2, 3]

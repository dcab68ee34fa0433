import pytest

from blockpredict.tasks.segment.methods.agglomerate.merge_tree import MergeTree
from blockpredict.tasks.segment.methods.agglomerate.method import Agglomerate
from blockpredict.tasks.segment.methods.components import Components


@pytest.fixture
def cuts(monkeypatch):
    """The blocks whose fragments were computed."""
    blocks = []
    for method in (Agglomerate, Components):

        def label_block(self, given, original=method.label_block):
            blocks.append(given.block)
            return original(self, given)

        monkeypatch.setattr(method, "label_block", label_block)
    return blocks


@pytest.fixture
def agglomerations(monkeypatch):
    """An item for each time that contacts were merged in bands."""
    calls, original = [], MergeTree.grow
    monkeypatch.setattr(MergeTree, "grow", lambda *given: calls.append(1) or original(*given))
    return calls

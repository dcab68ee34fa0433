"""A checkpoint that is a whole pickled module loads only with `model.trust_pickle`."""

import pytest
import torch

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.models.loaders import load_model
from tests import nets


def load_saved(folder, content, **settings):
    torch.save(content, folder / "net.pt")
    return load_model(ModelConfig(file=str(folder / "net.pt"), **settings))


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: {"epoch": 3, "model": net}])
def test_a_trusted_module_gives_its_own_result(tmp_path, wrap):
    (member,) = load_saved(tmp_path, wrap(nets.unet().train()), trust_pickle=True).members
    tile = torch.rand(1, 1, 9, 14, 14)
    assert not member.training
    assert torch.equal(member(tile), nets.unet()(tile))


def test_the_digest_follows_the_weights(tmp_path):
    first = load_saved(tmp_path, nets.unet(), trust_pickle=True).digest
    assert load_model(ModelConfig(file=str(tmp_path / "net.pt"), trust_pickle=True)).digest == first
    assert load_saved(tmp_path, nets.unet(seed=1), trust_pickle=True).digest != first


def test_the_refusal_names_the_key(tmp_path):
    with pytest.raises(ModelError, match=r"model\.trust_pickle: true"):
        load_saved(tmp_path, nets.unet())


def test_a_trusted_state_dict_still_needs_its_class(tmp_path):
    with pytest.raises(ModelError, match=r"Give it as `model\.weights`"):
        load_saved(tmp_path, nets.unet().state_dict(), trust_pickle=True)


def test_a_class_that_is_missing_is_named(tmp_path, monkeypatch):
    torch.save(nets.unet(), tmp_path / "net.pt")
    monkeypatch.delattr(nets, "UNet")
    with pytest.raises(ModelError, match=r"(?s)UNet.*PYTHONPATH"):
        load_model(ModelConfig(file=str(tmp_path / "net.pt"), trust_pickle=True))

"""Activations that are made again in backward."""

import pytest
import torch
from test_plan import bytes_kept_for_backward

from config import Config
from model import build_model
from modeling import architecture, recompute
from modeling.derived import Derived


@pytest.mark.parametrize(("family", "made_again"), [("gpt2", 2 * (32 + 32 + 128)), ("llama", 2 * 64)])
def test_backward_keeps_no_output_of_an_activation_or_a_layer_norm(model, family, made_again):
    cfg = Config(model=str(model(family)), seq_len=96)
    config = architecture.configure(cfg, architecture.load_config(cfg), None)
    real = build_model(cfg, config, torch.device("cpu"), torch.float32, Derived())
    lean = bytes_kept_for_backward(real, 5, 96)
    real.recomputes = False
    assert bytes_kept_for_backward(real, 5, 96) - lean == 5 * 96 * made_again * 4


def test_recomputing_still_notices_a_saved_tensor_changed_in_place():
    with recompute.cheap_activations():
        result = torch.ones(3, requires_grad=True).exp().mul_(2)
    with pytest.raises(RuntimeError, match="in-place"):
        result.sum().backward()


@pytest.mark.parametrize("recipe", [lambda node: node._saved_renamed, lambda node: node._saved_self])
def test_a_torch_whose_internals_have_changed_is_noticed_at_start_up(monkeypatch, capsys, recipe):
    assert recompute.pays(Config(), Derived())
    monkeypatch.setattr(recompute, "works", recompute.works.__wrapped__)
    monkeypatch.setitem(recompute.RECIPES, "SiluBackward0", recipe)
    assert not recompute.pays(Config(), Derived()) and "cannot recompute activations" in capsys.readouterr().out

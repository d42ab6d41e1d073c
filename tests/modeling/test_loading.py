"""from_pretrained loads the plain case and our reader all others. Both must give the same model."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from config import ModelSpec
from errors import UserError
from model import build_model
from modeling import architecture, building, vocabulary
from modeling.derived import Derived

CPU = torch.device("cpu")


def built(folder, rows=0):
    """The model, and whether our own reader has loaded it."""
    spec = ModelSpec(model=str(folder))
    config = architecture.configure(spec, architecture.load_config(spec), None)
    if rows:
        vocabulary.grow(config, rows)
    with mock.patch.object(building, "load", wraps=building.load) as load:
        return build_model(spec, config, CPU, torch.float32, Derived()).lm, load.called


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def as_published(tensors):
    """In 16 bits, and with a head that differs from the embedding even where the config ties the two."""
    return {name: tensor.bfloat16() for name, tensor in (tensors | {"lm_head.weight": torch.randn(333, 32)}).items()}


@pytest.mark.parametrize(("family", "change"), [("gpt2", dict), ("qwen2", as_published), ("gemma2", dict)])
def test_both_loaders_give_the_same_model(model, tmp_path, capfd, family, change):
    folder = rewritten(model(family), tmp_path / "base", change)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 7]}))
    transformers.logging.disable_progress_bar()  # as prepare does, except on a terminal
    plain, by_our_reader = built(folder)
    after_plain = torch.get_rng_state()
    assert not by_our_reader and capfd.readouterr() == ("", "")
    with mock.patch.object(building, "plain_folder", return_value=None):
        ours, _ = built(folder)
    assert torch.equal(torch.get_rng_state(), after_plain) and str(plain) == str(ours)
    (folder / "model.safetensors").write_bytes(b"")  # neither may depend on the file any longer
    for listing in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(listing(plain)), dict(listing(ours)), rtol=0, atol=0)
    assert all(p.untyped_storage().resizable() for p in plain.parameters())  # so it is torch's own, aligned memory
    assert plain.config._attn_implementation == ours.config._attn_implementation
    assert plain.generation_config.eos_token_id == ours.generation_config.eos_token_id == [0, 7]


def test_a_large_model_is_never_held_whole_by_from_pretrained(model, monkeypatch):
    monkeypatch.setattr(building, "WHOLE_IN_RAM", 1000)
    assert built(model("llama"))[1]


def test_what_from_pretrained_would_fill_in_at_random_is_grown_or_refused(model, tmp_path):
    grown, by_our_reader = built(model("llama"), rows=335)
    table = grown.get_input_embeddings().weight
    torch.testing.assert_close(table[334], table[:333].mean(0))
    assert by_our_reader
    name = "model.norm.weight"
    without = rewritten(model("llama"), tmp_path / "a", lambda all: {key: all[key] for key in all.keys() - {name}})
    with pytest.raises(UserError, match=f"has no weights for {name}"):
        built(without)
    with pytest.raises(UserError, match=rf"{name} is \[3\], and the config says \[32\]"):
        built(rewritten(model("llama"), tmp_path / "b", lambda all: all | {name: torch.ones(3)}))

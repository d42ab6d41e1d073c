"""The probes' answers are remembered, and only for the very model, code and libraries that gave them."""

from unittest import mock

import pytest
import reference
import torch

from modeling import probes

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOMETRAIN_CACHE", str(tmp_path))


def examined(lm):
    """The traits, and the passes through the model that it took to find them."""
    with mock.patch("torch.nn.functional.embedding", wraps=torch.nn.functional.embedding) as lookup:
        return probes.examine("tiny", lm, CPU), lookup.call_count


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_a_second_start_makes_no_pass(model, family):
    first, passes = examined(reference.load(model(family)))
    assert passes > 3 and examined(reference.load(model(family))) == (first, 0)


def test_any_change_is_probed_again(model, tmp_path):
    examined(reference.load(model("llama")))
    assert examined(reference.load(model("llama", seed=1)))[1]
    assert examined(reference.load(model("llama", rms_norm_eps=0.1)))[1]
    with mock.patch.object(probes.transformers, "__version__", "9"):
        assert examined(reference.load(model("llama")))[1]

    hooked = reference.load(model("llama"))
    hooked.model.layers[0].register_forward_pre_hook(lambda block, inputs: (inputs[0].cumsum(1),))
    assert not examined(hooked)[0].packs and examined(reference.load(model("llama")))[0].packs

    for file in tmp_path.glob("*/answer.json"):
        file.write_text(file.read_text().replace("true", "false"))
    traits, passes = examined(reference.load(model("llama")))
    assert traits.packs and passes


def test_a_lack_of_memory_is_not_remembered_as_an_answer(model):
    lm = reference.load(model("llama"))
    lm.set_attn_implementation("sdpa")
    with mock.patch("modeling.attention.layout", side_effect=torch.OutOfMemoryError), pytest.raises(RuntimeError):
        examined(lm)
    assert examined(lm)[0].unmasked

"""Models whose text goes through more than the decoder, whose code reads a weight itself, or whose base is FP8."""

import json
import shutil
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import reference
import tiny
import torch
import transformers
from harness import Refused, assert_follows, assert_identical, weights
from safetensors.torch import load_file, save_file
from test_four_bits import packed_base
from test_published import assert_same_logits, talked_to, whole
from transformers.models.timm_wrapper import modeling_timm_wrapper

from config import Config
from modeling import parts
from system import failures

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
pytestmark = pytest.mark.slow
CLIP = 0.15  # so low that it changes the weights, which start at about 0.1


@contextmanager
def a_small_timm():
    """Gemma 3n's real tower has 300M parameters, and timm is not installed."""

    def create(*_, **__):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4))

    with mock.patch.multiple(
        modeling_timm_wrapper, requires_backends=mock.DEFAULT, _create_timm_model_with_error_handling=create
    ):
        yield


def save_gemma3n(folder, clip):
    """The text's commonest words are among the ids that `embed_vision` and `embed_audio` look up."""
    text = tiny.TEXT | tiny.KINDS | {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 4}
    text |= {"laurel_rank": 4, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.5, 0.0]}
    audio = {"hidden_size": 16, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2, "input_feat_size": 8}
    config = transformers.Gemma3nConfig(
        text_config=text | {"altup_coef_clip": clip},
        vision_config={"hidden_size": 16, "vocab_offset": 320, "vocab_size": 6},
        audio_config=audio | {"vocab_offset": 326, "vocab_size": 7, "sscp_conv_channel_size": [4, 4]},
    )
    torch.manual_seed(0)
    with a_small_timm():
        lm = transformers.AutoModelForImageTextToText.from_config(config)
    for name, p in lm.named_parameters():
        if name.endswith("correct_output_scale"):  # it starts at 0, which would hide the layers after it
            p.data.fill_(1)
    lm.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def gemma3n(folder):
    with a_small_timm():
        return whole(folder)


def linear_layers(lm):
    layers = {name: m for name, m in lm.named_modules() if type(m) is torch.nn.Linear}
    return {name: layer for name, layer in layers.items() if "_tower" not in name and name != "lm_head"}


def round_to_4_bits(layers, but):
    for name, layer in layers.items():
        if not name.endswith(but):
            flat = layer.weight.data.reshape(1, -1)
            packed = bnb.functional.quantize_4bit(flat, quant_type="nf4", compress_statistics=True)
            layer.weight.data = bnb.functional.dequantize_4bit(*packed).view_as(layer.weight)


def greedy(lm):
    return lm.generate(input_ids=torch.tensor([[5, 9, 200]]), max_new_tokens=6, do_sample=False).tolist()


@pytest.mark.parametrize("way", ["--lora 2 --quantize 4bit", "--lora 2", ""])
@pytest.mark.long
def test_gemma_3n_trains_resumes_and_exports_without_timm(pool, short, text, tmp_path, way):
    base = save_gemma3n(tmp_path / "base", 120.0 if way == "--lora 2" else CLIP)
    flags = (*short(base), way)
    pool(2).train(tmp_path / "paused", *flags, "--stop-after 1")
    out = pool(2).train(tmp_path / "paused", *flags)
    assert_identical(out, pool(2).train(tmp_path / "unbroken", *flags))

    theirs = gemma3n(base)
    if "4bit" in way:
        round_to_4_bits(linear_layers(theirs), but="_coefs")
    if way:
        theirs = reference.with_adapters(theirs, 2, target_modules=list(linear_layers(theirs)))
    assert_follows(out, *reference.short_run(theirs.train(), base, text))
    if "4bit" in way:  # model/ is not in 4 bits
        theirs = peft.PeftModel.from_pretrained(gemma3n(base), out / "adapter")
    for ours in (gemma3n(out / "model"), talked_to(out / "model")[0]):
        assert_same_logits(ours, theirs.eval(), (1, 5, 321, 330, 7))
        assert greedy(ours) == greedy(theirs)
    before, after = load_file(base / "model.safetensors"), weights(out)
    towers = [key for key in before if "_tower." in key]
    assert after.keys() == before.keys() and any("vision_tower" in key for key in towers)
    assert all(torch.equal(after[key], before[key]) for key in towers)


def test_a_part_stays_only_if_the_logits_depend_on_it(tmp_path):
    class Wider(transformers.Mistral3ForConditionalGeneration):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = self.cap(output.logits) if self.cap else output.logits
            output.logits *= self.scale
            return output

    lm = Wider.from_pretrained(tiny.save_with_tower("mistral3", tmp_path))
    lm.cap, lm.scale, lm.spare = torch.nn.Tanh(), *(torch.nn.Parameter(torch.ones(1)) for _ in "ab")
    before = torch.get_rng_state()
    parts.drop_towers(lm)
    assert lm.cap and lm.scale is not None and torch.equal(torch.get_rng_state(), before)
    assert lm.spare is lm.model.vision_tower is lm.model.multi_modal_projector is None


def test_mamba_computes_with_a_weight_that_4_bits_therefore_leave_alone(tmp_path):
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=333, hidden_size=32, num_hidden_layers=2, state_size=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    cfg, theirs = Config(model=str(tmp_path), lora=2, quantize="4bit"), reference.load(tmp_path)
    round_to_4_bits(linear_layers(theirs), but="dt_proj")
    ours = packed_base(cfg, rules=2)
    assert_same_logits(ours, theirs)


def test_a_missing_package_is_one_line_with_its_install_command(pool, short, tmp_path):
    with pytest.raises(Refused, match=r"^[^\n]*timm library[^\n]* -m pip install [^\n]*timm$"):
        pool(1).train(tmp_path / "out", *short(save_gemma3n(tmp_path / "base", CLIP)), "--from-scratch")
    (tmp_path / "own_code.py").write_text("import not_installed\n")
    with pytest.raises(ImportError) as of_own_code:
        transformers.dynamic_module_utils.check_imports(tmp_path / "own_code.py")
    with pytest.raises(ImportError) as plain, mock.patch.dict(sys.modules, not_installed=None):
        __import__("not_installed")
    assert all(failures.explain(error.value).endswith("install not_installed") for error in (of_own_code, plain))
    assert failures.explain(ImportError("cannot import name 'x' from 'torch'")) is None  # a bug keeps its traceback


def in_fp8(plain, folder, tower_too):
    """As Ministral 3 Instruct is: one scale for a whole weight, and one for its input. `plain` gets the same values."""
    shutil.copytree(plain, folder)
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for key, weight in tensors.items():
        if key.endswith("proj.weight") and (tower_too or "language_model" in key):
            codes, scale = (weight * 128).to(torch.float8_e4m3fn), torch.tensor(1 / 128)
            stored |= {key: codes, f"{key}_scale_inv": scale, key.replace(".weight", ".activation_scale"): scale * 2}
            tensors[key] = codes.float() * scale
    save_file(tensors, plain / "model.safetensors")
    save_file(tensors | stored, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    settings["modules_to_not_convert"] = ["lm_head", "model.multi_modal_projector"]
    settings["modules_to_not_convert"] += [] if tower_too else ["model.vision_tower"]
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("tower_too", [False, True])
@pytest.mark.long(but_every=2)
def test_an_fp8_base_with_a_tower_is_merged(pool, short, text, tmp_path, tower_too):
    plain = tiny.save_with_tower("mistral3", tmp_path / "plain")
    out = pool(1).train(tmp_path / "out", *short(in_fp8(plain, tmp_path / "base", tower_too)), "--lora 2")
    layers = [name for name in linear_layers(whole(plain)) if "language_model" in name]
    theirs = reference.with_adapters(whole(plain), 2, target_modules=layers)
    assert_follows(out, *reference.short_run(theirs, plain, text))
    merged, rows = whole(out / "model"), reference.cut(reference.stream(plain, text), 16)[:4]
    torch.testing.assert_close(reference.mean_loss(merged, rows), reference.mean_loss(theirs, rows))
    assert greedy(merged) == greedy(theirs)
    before, after = load_file(plain / "model.safetensors"), weights(out)
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key].float(), before[key]) for key in before if "language_model" not in key)

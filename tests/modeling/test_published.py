"""Models as they are published: with a tower, already quantized, as an adapter, or short of some tokens."""

import json
import shutil

import pytest
import reference
import tiny
import torch
import transformers
from harness import (
    Refused,
    as_generate_loads,
    assert_follows,
    assert_identical,
    assert_same_to_rounding,
    column,
    weights,
)
from safetensors.torch import load_file, save_file

import checkpoint

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow


def whole(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


def talked_to(folder):
    return as_generate_loads(folder)


def assert_same_logits(a, b, ids=(1, 5, 9, 200, 7)):
    torch.testing.assert_close(*(lm(input_ids=torch.tensor([ids])).logits for lm in (a, b)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", tiny.TOWERS)
@pytest.mark.long(but_every=5)
def test_the_text_model_trains_and_the_tower_comes_out_unchanged(pool, short, text, tmp_path, family):
    base = tiny.save_with_tower(family, tmp_path / "base")
    before, lm = load_file(base / "model.safetensors"), whole(base)
    tower = {key for key in before if "vis" in key or "projector" in key}
    full = pool(2).train(tmp_path / "full", *short(base), "--pipeline 2" if "qwen" in family else "--shard model")
    assert_follows(full, *reference.short_run(lm, base, text))
    assert_same_logits(talked_to(full)[0], whole(full / "model"))

    lora = pool(1).train(tmp_path / "lora", *short(base), "--lora 2")
    layers = [n for n, m in lm.named_modules() if isinstance(m, torch.nn.Linear) and "language_model" in n]
    theirs = reference.with_adapters(whole(base), 2, target_modules=layers)
    assert_follows(lora, *reference.short_run(theirs, base, text))
    for ours in (peft.PeftModel.from_pretrained(whole(base), lora / "adapter"), whole(lora / "model")):
        assert_same_logits(ours, theirs)
    for after in (weights(full), weights(lora)):
        assert after.keys() == before.keys() and tower and all(torch.equal(after[key], before[key]) for key in tower)
    in_text = sum(p.numel() for n, p in lm.named_parameters() if "language_model" in n or "lm_head" in n)
    assert sum(t.numel() for key, t in checkpoint.read(full / "checkpoints/step-3") if key[:6] == "model/") == in_text


def in_4_bits(model, folder):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    lm = transformers.AutoModelForCausalLM.from_pretrained(model("llama", hidden_size=64), quantization_config=settings)
    lm.save_pretrained(folder)
    return lm.dequantize(torch.float32)


def rewritten(source, folder, settings, convert):
    """The files with some tensors converted, and the model that transformers makes of them."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v for item in tensors.items() for k, v in convert(*item).items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings | {"dequantize": True}}
    (folder / "config.json").write_text(json.dumps(config))
    lm = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return lm.float()


def in_fp8(model, folder):
    def convert(key, weight):
        if not key.endswith("proj.weight"):
            return {key: weight}
        scales = torch.rand(len(weight) // 16, weight.shape[1] // 16) / 100 + 0.005
        return {key: (weight * 100).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}

    return rewritten(model("qwen3"), folder, {"quant_method": "fp8", "weight_block_size": [16, 16]}, convert)


def in_mxfp4(model, folder):
    def convert(key, weight):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {key: weight}
        shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
        codes, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 123, shape).byte()
        return {f"{key}_blocks": codes, f"{key}_scales": scales}

    return rewritten(model("gpt_oss"), folder, {"quant_method": "mxfp4"}, convert)


@pytest.mark.parametrize(("make", "kind"), [(in_4_bits, "4bit"), (in_fp8, "fp8"), (in_mxfp4, "mxfp4")])
@pytest.mark.long
def test_a_quantized_base_trains_with_lora(pool, short, model, text, tmp_path, make, kind):
    pytest.importorskip("bitsandbytes")
    unpacked = make(model, base := tmp_path / "base").eval()
    tiny.tokenizer().save_pretrained(base)
    with pytest.raises(Refused, match="already quantized.*add --lora"):
        pool(2).train(tmp_path / "out", *short(base))
    out = pool(2).train(tmp_path / "out", *short(base), "--lora 2 --lora-targets attention --pipeline 2")
    assert f"merged into the base's {kind} weights, unpacked" in pool(2).output
    theirs = reference.with_adapters(unpacked, 2, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    assert_follows(out, *reference.short_run(theirs, base, text))
    assert_same_logits(reference.load(out / "model"), theirs)


def test_a_mixture_says_which_layers_are_adapted_and_starts_quietly(pool, short, model, tmp_path):
    pool(1).train(tmp_path, *short(model("mixtral")), "--lora 2 --lora-targets all")
    rule = "rank 2, on q_proj, k_proj, v_proj, o_proj, gate, experts.down_proj, experts.gate_up_proj"
    assert rule in pool(1).output and "Traceback" not in pool(1).process.output


def test_alpha_and_layer_names(pool, short, model, text, tmp_path):
    base = model("llama")
    pool(1).train(tmp_path, *short(base), "--lora 2 --lora-alpha 7 --lora-targets v_proj mlp.up_proj")
    theirs = reference.with_adapters(reference.load(base), 2, lora_alpha=7, target_modules=["v_proj", "up_proj"])
    assert_follows(tmp_path, *reference.short_run(theirs, base, text))
    with pytest.raises(Refused, match="w_proj matches no layer.*q_proj, k_proj"):
        pool(1).train(tmp_path / "other", *short(base), "--lora 2 --lora-targets w_proj")


@pytest.mark.parametrize("way", ["", "--pipeline 2", "--shard model"])
@pytest.mark.long(but_every=3)
def test_training_goes_on_from_an_adapter_that_peft_wrote(pool, short, model, text, tmp_path, way):
    base = model("llama")
    theirs = reference.with_adapters(reference.load(base), 3, target_modules=["q_proj"], init_lora_weights=False)
    theirs.save_pretrained(tmp_path / "adapter")
    out = pool(2).train(tmp_path / "out", *short(tmp_path / "adapter"), "--skip-merge --lora 3", way)
    assert_follows(out, *reference.short_run(theirs, base, text))
    assert_same_logits(talked_to(out)[0], theirs)


@pytest.mark.long
def test_added_tokens_grow_the_model_and_are_learnt_under_any_split(pool, short, model, tmp_path):
    (tmp_path / "a.txt").write_text("the <猫> sees a <dog> and " * 30)
    for family in ("llama", "qwen2"):  # with a head of its own, and tied
        flags = (*short(model(family)), "--data", tmp_path / "a.txt", "--add-tokens <猫> <dog> --lora 2")
        alone = pool(1).train(tmp_path / family, *flags)
        tokenizer, table = talked_to(alone)[1], weights(alone)["model.embed_tokens.weight"]
        assert tokenizer.encode("<猫><dog>") == [333, 334] and len(table) == 335
        assert torch.equal(table[:333], load_file(model(family) / "model.safetensors")["model.embed_tokens.weight"])
        assert (table[333] - table[334]).abs().max() > 1e-3  # they began alike

        grown = reference.load(model(family))
        grown.resize_token_embeddings(335, mean_resizing=False)
        tables = {"embed_tokens": grown.get_input_embeddings(), "lm_head": grown.get_output_embeddings()}
        for layer in tables.values():
            layer.weight.data[333:] = layer.weight.data[:333].mean(0)
        rows = dict.fromkeys(list(tables)[: 1 if family == "qwen2" else 2], [333, 334])
        theirs = reference.with_adapters(grown, 2, trainable_token_indices=rows)
        assert_follows(alone, *reference.short_run(theirs, alone / "model", tmp_path / "a.txt"))
        for way in ("--pipeline 2", "--shard model"):
            out = pool(2).train(tmp_path / f"{family}{way}", *flags, way, "--stop-after 1")
            assert_same_to_rounding(pool(2).train(out, *flags, way), alone)
        shutil.rmtree(alone / "model")
        assert_same_logits(talked_to(alone)[0], theirs, (1, 333, 334))


@pytest.mark.long
def test_a_larger_tokenizer_grows_the_embedding_in_full_tuning(pool, short, model, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["garden river"])
    tokenizer.save_pretrained(tmp_path / "larger")
    flags = (*short(model("gpt2")), "--tokenizer", tmp_path / "larger")
    pool(2).train(tmp_path / "paused", *flags, "--stop-after 1")
    assert_identical(pool(2).train(tmp_path / "paused", *flags), pool(2).train(tmp_path / "out", *flags))
    assert reference.load(tmp_path / "out/model").get_input_embeddings().num_embeddings == 334


def test_lora_trains_the_rows_of_a_templates_untrained_tokens(pool, short, model, chats, tmp_path):
    base = shutil.copytree(model("qwen2"), tmp_path / "base")
    (base / "chat_template.jinja").write_text("{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}")
    flags = (*short(base), "--data", chats, "--seq-len 128 --lora 2")
    pool(1).train(tmp_path / "trained", *flags)
    assert "trains the rows" not in pool(1).output
    tensors = load_file(base / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    table[2] = table[1]
    save_file(tensors, base / "model.safetensors")
    out = pool(1).train(tmp_path / "out", *flags)
    assert "the rows of '<|start|>', '<|end|>'" in pool(1).output and column(out, "loss")
    assert (weights(out)["model.embed_tokens.weight"] != table).any(1).nonzero().flatten().tolist() == [1, 2]


def test_the_export_keeps_the_bases_other_files(pool, short, model, tmp_path):
    base = shutil.copytree(model("llama"), tmp_path / "base")
    extra = {"LICENSE": b"terms", "tokenizer.model": b"\x00pieces", "preprocessor_config.json": b"{}"}
    for name, content in (extra | {"old.gguf": b"weights", "consolidated.pth": b"weights"}).items():
        (base / name).write_bytes(content)
    out = pool(1).train(tmp_path / "out", *short(base)) / "model"
    assert {name: (out / name).read_bytes() for name in extra} == extra and not [
        *out.glob("*.gguf"),
        *out.glob("*.pth"),
    ]

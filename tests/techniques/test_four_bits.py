"""4-bit weights, whole or split, against plain peft on the weights that bitsandbytes' own round trip gives."""

import json
import os
import signal
from unittest import mock

import pytest
import reference
import torch
import transformers
from harness import TRAIN, assert_follows, assert_identical, checkpoints, python, wait_until, weights, words
from large import LiveBytes
from safetensors.torch import load_file
from worker import saving, train

import checkpoint
import config
import train_ddp
from config import Config
from modeling import architecture, four_bits
from modeling.derived import Derived
from modeling.files import Files
from modeling.loading import Pretrained
from modeling.parts import blocks

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
pytestmark = pytest.mark.slow
QLORA = "--lora 4 --quantize 4bit"


def rounded(folder):
    lm = reference.load(folder)
    for name, p in blocks(lm).named_parameters():
        if p.ndim > 1 and not name.endswith("gate.weight"):  # a router stays as it is
            weight = p.data.T.contiguous() if lm.config.model_type == "gpt2" else p.data
            packed = bnb.functional.quantize_4bit(weight.reshape(1, -1), quant_type="nf4", compress_statistics=True)
            weight = bnb.functional.dequantize_4bit(*packed).view_as(weight)
            p.data = weight.T.contiguous() if lm.config.model_type == "gpt2" else weight
    return lm


@pytest.mark.parametrize(
    ("size", "family", "way"),
    [
        (1, "llama", ""),
        (2, "llama", "--pipeline 2 --activation-checkpointing"),
        (3, "llama", "--shard model"),
        (1, "llama", "--shard model --offload --activation-checkpointing"),
        (2, "gpt2", "--pipeline 2"),
        (2, "gpt2", "--shard model --offload"),
        (2, "mixtral", "--pipeline 2 --lora-targets attention"),
        (2, "mixtral", "--shard model --activation-checkpointing --lora-targets attention"),
        (2, "mixtral", "--shard model --lora-targets all"),
        (2, "mixtral", "--pipeline 2 --activation-checkpointing --lora-targets all"),
    ],
)
@pytest.mark.long(but_every=7)
def test_every_way_matches_one_process_on_the_same_weights(pool, short, model, text, tmp_path, size, family, way):
    pool(size).train(tmp_path, *short(model(family)), QLORA, way)
    targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]} if "attention" in way else {}
    lm = reference.with_adapters(rounded(model(family)), 4, **targets)
    assert_follows(tmp_path, *reference.short_run(lm, model(family), text))
    merged = peft.PeftModel.from_pretrained(reference.load(model(family)), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(reference.load(tmp_path / "model").state_dict(), merged.state_dict())


def packed_base(cfg, rules):
    base = Pretrained(cfg, architecture.load_config(cfg), torch.float32, Derived(rules=rules), packs=True)
    base.fill(base.lm.parameters(), torch.device("cpu"))
    return base.lm.eval()


def test_experts_and_scales_are_quantized(model):
    cfg = Config(model=str(model("mixtral", hidden_size=128)), lora=2, quantize="4bit")
    lm = packed_base(cfg, rules=2)
    before = sum(p.numel() for p in blocks(reference.load(cfg.model)).parameters() if p.numel() > 512)
    after = sum(p.nbytes for name, p in blocks(lm).named_parameters() if ".packed." in name)
    assert after / before == pytest.approx(four_bits.BYTES, abs=0.001)


def test_the_first_releases_runs_keep_its_quantization(model):
    cfg = Config(model=str(model("llama", hidden_size=64)), lora=2, quantize="4bit")
    ours = packed_base(cfg, rules=1)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(cfg.model, quantization_config=settings).train()
    ids = torch.arange(1, 9)[None]
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits)


@pytest.mark.long
def test_a_checkpoint_that_names_no_rules_goes_on_by_the_first(pool, short, model, tmp_path):
    flags = words(*short(model("mixtral")), QLORA, "--lora-targets all")
    pool(2).call(by_the_first_rules, [*flags, "--out", tmp_path / "unbroken"])
    pool(2).call(by_the_first_rules, [*flags, "--out", tmp_path / "paused", "--stop-after", "1"])
    assert_identical(pool(2).train(tmp_path / "paused", *flags), tmp_path / "unbroken")


def by_the_first_rules(ranks, flags):
    def without_the_rules(derived):
        return {name: value for name, value in vars(derived).items() if name != "rules"}

    with mock.patch("running.run.asdict", without_the_rules), mock.patch.object(Derived, "of_a_run") as of_a_run:
        of_a_run.return_value = Derived(rules=1)
        train_ddp.train(config.parse(flags), ranks)


@pytest.mark.parametrize("way", ["--shard model", "--pipeline 2"])
@pytest.mark.long
def test_resuming_is_bit_identical(pool, short, model, tmp_path, way):
    flags = (*short(model("llama")), QLORA, way)
    pool(2).train(tmp_path / "paused", *flags, "--stop-after 1")
    assert_identical(pool(2).train(tmp_path / "paused", *flags), pool(2).train(tmp_path / "unbroken", *flags))


def tensors_read(ranks, flags):
    with mock.patch.object(Files, "stored", autospec=True, side_effect=Files.stored) as stored:
        train(ranks, flags, export=lambda *_: None)
    return sorted({call.args[1] for call in stored.call_args_list})


def test_a_stage_reads_only_its_own_tensors(pool, short, model, tmp_path):
    first, last = pool(2).call(tensors_read, words(*short(model("llama")), QLORA, "--pipeline 2 --out", tmp_path))
    first.remove("lm_head.weight")  # rank 0 looks through it for untrained tokens
    assert sorted(first + last) == sorted(load_file(model("llama") / "model.safetensors"))
    assert all("layers.0" in key or "embed" in key for key in first)


def most_held(ranks, flags):
    counter = LiveBytes(computes=True)
    counter.training = True
    with counter:
        train(ranks, flags)
    return counter.peak


@pytest.mark.parametrize("way", ["--pipeline 2", "--shard model"])
@pytest.mark.long
def test_no_rank_holds_the_model_from_start_to_export(pool, short, model, tmp_path, way):
    base = model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=6)
    flags = words(*short(base), QLORA, way, "--max-steps 1 --seq-len 4 --batch-size 2 --lora 1 --out", tmp_path)
    assert max(pool(2).call(most_held, flags)) < 0.4 * (base / "model.safetensors").stat().st_size


@pytest.mark.long
def test_skip_merge_writes_only_the_adapter_and_the_merge_can_follow(pool, short, model, tmp_path):
    flags = (*short(model("llama")), QLORA, "--pipeline 2")
    out = pool(2).train(tmp_path / "out", *flags, "--skip-merge")
    assert (out / "adapter/adapter_model.safetensors").exists() and not (out / "model").exists()
    assert "model" not in pool(2).output.splitlines()[-1].replace(str(out), "")
    assert_identical(pool(2).train(out, *flags), pool(2).train(tmp_path / "merged", *flags))


@pytest.mark.long
def test_a_second_ctrl_c_during_the_merge_loses_nothing(start, pool, short, model, tmp_path):
    script = tmp_path / "slow_merge.py"
    script.write_text(
        f"import sys, time; sys.path.insert(0, {json.dumps(str(TRAIN.parent))})\n"
        "import train_ddp; from modeling import weight_files\n"
        "weight_files.begin = lambda *_: (print('merging', flush=True), time.sleep(99))\n"
        "train_ddp.main()\n"
    )
    flags = (*short(model("llama")), "--lora 4")
    run = start(python(script, *flags, "--out out"), env={"HIDDEN_PACKAGES": ""})
    run.until(lambda: "merging" in run.output)
    wait_until(lambda: run.popen.poll() is not None or os.kill(run.popen.pid, signal.SIGINT), 30)
    out, unbroken = tmp_path / "out", pool(1).train(tmp_path / "unbroken", *flags)
    assert checkpoints(out) == [3] and dict(checkpoint.read(out / "checkpoints/step-3")) and not weights(out)
    torch.testing.assert_close(*(load_file(each / "adapter/adapter_model.safetensors") for each in (out, unbroken)))
    assert_identical(pool(1).train(out, *flags), unbroken)


def on_host(ranks, flags):
    packed = []

    class Counting(torch.autograd.graph.save_on_cpu):
        def __init__(self, **options):
            super().__init__(**options)
            pack = self.pack_hook
            self.pack_hook = lambda tensor: (packed.append(list(tensor.shape)), pack(tensor))[1]

    with (
        saving(inputs_on_host=True),
        mock.patch("torch.autograd.graph.save_on_cpu", Counting),
    ):
        train(ranks, flags)
    return packed.count([2, 16, 32])


@pytest.mark.parametrize("way", ["--pipeline 2", "--shard model"])
@pytest.mark.long
def test_checkpointed_inputs_can_wait_on_the_host(pool, short, model, tmp_path, way):
    flags = (*short(model("llama")), QLORA, "--activation-checkpointing", way)
    assert min(pool(2).call(on_host, words(*flags, "--out", tmp_path / "host"))) >= 3
    assert "activations are offloaded to RAM" in pool(2).output
    assert_identical(tmp_path / "host", pool(2).train(tmp_path / "card", *flags))

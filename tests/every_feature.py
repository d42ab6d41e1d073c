"""A short run of every technique and objective. The tests take each through simulated cards, and through real ones."""

import functools
import json
from dataclasses import dataclass

import pytest
import tiny
import torch
from harness import ROOT, column, summary, weights, words
from safetensors.torch import load_file
from test_dpo import make_pairs


@dataclass(frozen=True)
class Case:
    flags: str = ""
    data: str = "text"  # a key of the `data` fixture
    family: str = "llama"
    ranks: int = 2
    tolerance: float | None = 0.005  # of the losses against the CPU's, or None where a secret draws the rows
    steps: int = 4  # with a pause halfway
    resumes_exactly: bool = True  # if not, the run on CPUs pauses too
    short: str = ""  # the cards on which it runs without --all


QLORA = "--lora 4 --quantize 4bit"
ROUNDS = "--local-steps 2"
REWARDS = f"--reward {ROOT}/examples/rewards.py --replies 3 --reply-tokens 3"
CASES = {
    "text": Case(family="gpt2", short="20xx"),
    "chats": Case(data="chats"),
    "muon": Case("--optimizer muon"),
    "adaptive muon": Case("--optimizer muon --muon-beta2 0.97"),
    "checkpointing": Case("--activation-checkpointing"),
    "lora": Case("--lora 4", family="gpt2"),
    "qlora": Case(f"{QLORA} --activation-checkpointing", "chats", short="30xx"),
    "qlora experts": Case(f"{QLORA} --lora-targets all", family="mixtral"),
    "lean": Case("--lean", short="20xx"),
    "shard optimizer": Case("--shard optimizer"),
    "shard model": Case("--shard model"),
    "offload": Case("--shard model --offload"),
    "shard 4 bits": Case(f"--shard model {QLORA}"),
    "offload 4 bits": Case(f"--shard model --offload {QLORA}"),
    "pipeline": Case("--pipeline 2", family="gpt2", short="20xx"),
    "pipeline qlora": Case(f"--pipeline 2 {QLORA}", "chats"),
    "pipeline qlora experts": Case(f"--pipeline 2 {QLORA} --activation-checkpointing", family="mixtral"),
    "shard 4-bit experts": Case(f"--shard model {QLORA} --activation-checkpointing", family="mixtral"),
    "lean shard optimizer": Case("--lean --shard optimizer"),
    "lean shard model": Case("--lean --shard model"),
    "lean offload": Case("--lean --shard model --offload"),
    "lean pipeline": Case("--lean --pipeline 2"),
    "compress bf16": Case("--compress bf16"),
    "compress fp16": Case("--compress fp16"),
    # It compresses from the third step of each command on, and a checkpoint leaves out its buffers.
    "powersgd": Case("--compress powersgd --powersgd-rank 2", steps=8, resumes_exactly=False),
    "local steps": Case(ROUNDS),
    "outer bits": Case(f"{ROUNDS} --outer-bits 4"),
    "outer muon": Case(f"{ROUNDS} --outer-optimizer muon"),
    "federated": Case(f"{ROUNDS} --federated", "clients"),
    "secure sum": Case(f"{ROUNDS} --federated --secure-sum", "clients", ranks=3),
    "privacy": Case("--noise-multiplier 0.5", "chats", tolerance=None),
    "privacy lora": Case("--noise-multiplier 0.5 --lora 4", "chats", tolerance=None),
    "dpo": Case("--dpo 0.1 --val-fraction 0.4", "pairs"),  # two pairs would show bf16's rounding
    "balance loss": Case("--balance-loss 0.01", family="mixtral"),
    "teacher": Case("--teacher TEACHER --teacher-top 8", "chats"),
    "teacher in 4 bits": Case("--teacher TEACHER --teacher-quantize 4bit --lora 4 --pipeline 2"),
    "keep": Case("--keep 1 --compile"),
    "keep qlora": Case(f"--keep 1 --compile {QLORA}", "chats"),
    "keep lean": Case("--keep 1 --lean --teacher TEACHER", "chats"),
    "keep hybrid": Case("--keep 1 --lora 4 --activation-checkpointing", "chats", family="lfm2"),
    "keep experts": Case(f"--keep 1 --shard model --offload {QLORA}", "chats", family="mixtral"),
    "keep pipeline": Case("--keep 1 --pipeline 2", family="gpt2"),
    # In 16 bits a token may be drawn otherwise, and then the losses differ.
    "rewards qlora": Case(f"{REWARDS} {QLORA} --compile", "prompts", tolerance=None),
    "rewards hybrid": Case(f"{REWARDS} --lora 4 --activation-checkpointing", "prompts", "lfm2", tolerance=None),
    "rewards pipeline": Case(f"{REWARDS} --pipeline 2", "prompts", tolerance=None),
    "teacher self": Case("--teacher self --reply-tokens 3 --shard model", "prompts", tolerance=None),
    "mix": Case("--data-weights 1 2", "two texts"),
    "add tokens": Case("--add-tokens <a> <b> --lora 4", "chats"),
    "from scratch": Case("--from-scratch"),
    "epochs auto": Case("--epochs auto"),
    "compile": Case("--compile", "chats"),
    "compile lora": Case("--compile --lora 4", "chats"),
    "compile lean": Case("--compile --lean"),
    "compile pipeline": Case(f"--compile --pipeline 2 {QLORA}", "chats"),
    "compile shard model": Case(f"--compile --shard model {QLORA}"),
    "compile qlora": Case(f"--compile {QLORA}"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory, text, chats):
    folder = tmp_path_factory.mktemp("data")
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in make_pairs(20)))
    prompts = ({"prompt": f"{n}?", "answer": "a", "passage": tiny.text(1, seed=n)} for n in range(12))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
    for client in range(3):
        (folder / f"{client}.txt").write_text(tiny.text(45, seed=client))
    return {
        "text": (text, "--seq-len 16"),
        "two texts": (folder / "1.txt", folder / "2.txt", "--seq-len 16"),
        "clients": (folder / "{client}.txt", "--seq-len 16"),
        "chats": (chats, "--seq-len 128"),
        "prompts": (folder / "prompts.jsonl",),
        "pairs": (folder / "pairs.jsonl", "--seq-len 128"),
    }


@pytest.fixture(scope="module")
def flags(model, data):
    common = "--batch-size 4 --warmup-steps 1 --lr 3e-3 --val-fraction 0.1 --shares equal"

    def of(case, samples="--samples 0"):
        own = [model("llama", seed=1) if word == "TEACHER" else word for word in case.flags.split()]
        length = f"--max-steps {case.steps}"
        return words("--model", model(case.family), "--data", *data[case.data], common, samples, length, *own)

    return of


@pytest.fixture(scope="module")
def on_cpus(pool, flags, tmp_path_factory):
    """on_cpus(case) is the folder of the same run on ranks that know of no card."""

    @functools.cache
    def get(case):
        out, uncompiled = tmp_path_factory.mktemp("cpu"), [word for word in flags(case) if word != "--compile"]
        if not case.resumes_exactly:
            pool(case.ranks).train(out, *uncompiled, "--device cpu --stop-after", case.steps // 2)
        return pool(case.ranks).train(out, *uncompiled, "--device cpu")

    return get


def assert_as_on_cpus(out, case, model, on_cpus):
    exported, first = weights(out), load_file(model(case.family) / "model.safetensors")
    assert all(tensor.isfinite().all() for tensor in exported.values())
    assert any(not torch.equal(tensor, first[name].to(tensor.dtype)) for name, tensor in exported.items())
    if "--lean" in case.flags:
        assert {tensor.dtype for tensor in exported.values()} == {torch.bfloat16}
    if case.tolerance:
        exact = on_cpus(case)
        assert column(out, "loss") == pytest.approx(column(exact, "loss"), rel=case.tolerance)
        assert column(out, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=10 * case.tolerance)
        assert summary(out)["val_loss"] == pytest.approx(summary(exact)["val_loss"], rel=case.tolerance)

"""Every technique, objective and command on simulated cards, and proof that the simulation notices a stray tensor."""

import copy
import functools
import json
import re
import tempfile
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from every_feature import CASES, Case, assert_as_on_cpus, data, flags, on_cpus  # noqa: F401
from harness import ROOT, Refused, checkpoints, column, summary, weights, words
from simulated_card import RTX_20XX, RTX_30XX, CardPool, run_script, strictly
from simulated_tensors import Mismatch, is_on_card, record
from torch.nn.attention import varlen
from worker import saving, train

import config
import launch
import train_ddp

pytestmark = pytest.mark.slow
CARDS = {"30xx": RTX_30XX, "20xx": RTX_20XX}
both_cards = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)


def each_case_on_each_card():
    """Those with three ranks come last, so that theirs do not idle beside the others."""
    for name, case in sorted(CASES.items(), key=lambda item: item[1].ranks):
        for label, card in CARDS.items():
            yield pytest.param(case, card, id=f"{name}-{label}", marks=[] if label in case.short else pytest.mark.long)


@pytest.fixture(scope="session")
def cards(pool):
    """cards(2) is two ranks with a simulated card each. All the modules that import this share the same ranks."""
    return lambda size=2: pool(size, "--device cuda", CardPool)


def train_and_look(ranks, flags):
    """Train, and tell where this rank's weights were, and what the simulation recorded."""
    on_card = []

    def optimizer(cfg, model):
        in_blocks = [p for name, p in model.named_parameters() if re.search(r"\.\d+\.", name)]
        on_card.extend(is_on_card(p) for p in in_blocks if p.is_contiguous())  # a placeholder is one number, expanded
        return train_ddp.PLAIN_DDP.optimizer(cfg, model)

    with mock.patch("running.samples.ANSWER_TOKENS", 3):  # each later token of a sample takes the second's way
        train(ranks, flags, optimizer=optimizer)
    nccl = sorted({name for backend, name in record.collectives if backend == "nccl"})
    seen = {"blocks on card": sorted(set(on_card)), "nccl": nccl, "max_q": record.max_q, "graphs": len(record.graphs)}
    return seen | record.copied


@pytest.mark.parametrize(("case", "card"), list(each_case_on_each_card()))
def test_a_run_pauses_resumes_and_exports(cards, flags, model, on_cpus, tmp_path, case, card):
    ranks, command = cards(case.ranks), words(*flags(case, samples=""), "--out", tmp_path)
    if "--lean" in command and card == RTX_20XX:
        with pytest.raises(Refused, match=r"\A[^\n]*has no native bf16[^\n]*\Z"):
            ranks.call(train_and_look, command, card=card)
        return

    paused = ranks.call(train_and_look, words(*command, "--stop-after", case.steps // 2), card=card)
    assert checkpoints(tmp_path) == [case.steps // 2]
    resumed = ranks.call(train_and_look, command, card=card)
    assert summary(tmp_path)["steps"] == case.steps
    if "--federated" not in command and "--noise-multiplier" not in command:
        assert json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[-1])["step"] == case.steps
    for seen in paused + resumed:
        assert seen["blocks on card"] == ["--offload" not in command]
        assert seen["nccl"] and seen["to card"]
        assert bool(seen["graphs"]) == ("--compile" in command)
    assert_as_on_cpus(tmp_path, case, model, on_cpus)


@pytest.fixture(scope="module")
def trained(cards, flags, tmp_path_factory):
    """trained(card) is the folder of a run on chats, and what rank 0 saw."""

    @functools.cache
    def get(card):
        out = tmp_path_factory.mktemp("trained")
        return out, cards().call(train_and_look, words(*flags(CASES["chats"]), "--out", out), card=card)[0]

    return get


@pytest.mark.parametrize(("card", "precision", "flash"), [(RTX_30XX, "bf16", True), (RTX_20XX, "fp16", False)])
@pytest.mark.long(but_every=2)
def test_the_card_decides_the_precision_and_the_attention(trained, card, precision, flash):
    out, seen = trained(card)
    assert (summary(out)["precision"], bool(seen["max_q"])) == (precision, flash)


def with_inputs_on_the_host(ranks, flags):
    with saving(inputs_on_host=True):
        return train_and_look(ranks, flags)


@both_cards
@pytest.mark.long
def test_checkpointed_inputs_go_to_the_host_and_come_back(cards, flags, tmp_path, card):
    command, copied = flags(CASES["checkpointing"]), {}
    for name, function in (("card", train_and_look), ("host", with_inputs_on_the_host)):
        cards().call(function, words(*command, "--stop-after 2 --out", tmp_path / name), card=card)
        copied[name] = cards().call(function, words(*command, "--out", tmp_path / name), card=card)[0]
    assert all(copied["host"][way] > copied["card"][way] for way in ("to host", "to card"))
    assert column(tmp_path / "host", "loss") == column(tmp_path / "card", "loss")


def with_savers(ranks, flags, savers):
    """What a step copies, and what the host reads from the card within its micro-batches."""
    seen = {"reads": [], "to host": 0}

    def gradients(*arguments):
        events, copied = len(record.events), record.copied["to host"]
        loss = train_ddp.gradients(*arguments)
        seen["reads"] += [event for event in record.events[events:] if event[0] == "read"]
        seen["to host"] += record.copied["to host"] - copied
        return loss

    def optimizer(cfg, model):
        seen["embedding on card"] = is_on_card(model.lm.get_input_embeddings().weight)
        return train_ddp.PLAIN_DDP.optimizer(cfg, model)

    with saving(**savers):
        train(ranks, flags, gradients=gradients, optimizer=optimizer)
    return seen


@pytest.mark.parametrize(("name", "card"), [("qlora", RTX_30XX), ("pipeline qlora", RTX_20XX)])
@pytest.mark.long
def test_a_frozen_embedding_on_the_host_and_small_chunks_change_nothing(cards, flags, tmp_path, name, card):
    command, savers = flags(CASES[name]), {"embedding_on_host": True, "loss_rows": 7}
    cards().call(with_savers, words(*command, "--stop-after 2 --out", tmp_path / "host"), savers, card=card)
    first, _ = cards().call(with_savers, words(*command, "--out", tmp_path / "host"), savers, card=card)
    assert "embedding stays in host memory" in cards().output
    assert not first["embedding on card"] and not first["reads"]
    assert cards().call(with_savers, words(*command, "--out", tmp_path / "card"), {}, card=card)[0]["embedding on card"]
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "host", key) == pytest.approx(column(tmp_path / "card", key), rel=1e-3)
    torch.testing.assert_close(weights(tmp_path / "host"), weights(tmp_path / "card"), rtol=0, atol=1e-3)


def test_the_head_does_not_go_to_the_host_with_the_inputs(cards, flags, model, tmp_path):
    wide = model("llama", vocab_size=20_000)
    command = words(*flags(Case("--lora 4 --activation-checkpointing", steps=2)), "--model", wide, "--out", tmp_path)
    assert 0 < cards().call(with_savers, command, {"inputs_on_host": True})[0]["to host"] < 20_000 * 32 * 2


def reads_behind_a_collective(ranks, flags):
    """Copies to the host that would wait for a collective themselves, from the first step on."""

    def noting(collective):
        return lambda *args, **kwargs: (record.events.append(("collective", "")), collective(*args, **kwargs))[1]

    def gradients(*arguments):
        return noting(train_ddp.gradients)(*arguments)  # DDP's all-reduce is in there

    def all_reduce(tensor, *args, real=dist.all_reduce, **kwargs):
        return (noting(real) if is_on_card(tensor) else real)(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", all_reduce):
        train(ranks, flags, gradients=gradients, before_first_step=lambda *_: record.events.clear())
    return [
        after for before, after in pairwise(record.events) if before[0] == "collective" and after[0] != "collective"
    ]


@pytest.mark.parametrize("name", ["text", "local steps"])
@pytest.mark.long(but_every=2)
def test_the_host_waits_for_a_collective_by_synchronizing_and_never_inside_a_copy(cards, flags, tmp_path, name):
    for waits in cards().call(reads_behind_a_collective, words(*flags(CASES[name]), "--out", tmp_path)):
        assert len(waits) >= 4 and {kind for kind, _ in waits} == {"sync"}


def groups_first_used_after_the_plan(ranks, flags):
    """The members of each NCCL group that is made once free memory has been measured, and the calls before that."""
    late, early, measure, make = [], [], torch.cuda.mem_get_info, dist.new_group

    def measuring(*arguments):
        early[:] = early or [name for backend, name in record.collectives if backend == "nccl"] or ["none"]
        return measure(*arguments)

    def making(members, *rest):
        if early and "gloo" not in rest:
            late.append(members)
        return make(members, *rest)

    with mock.patch("torch.cuda.mem_get_info", measuring), mock.patch.object(dist, "new_group", making):
        train(ranks, flags)
    return late, early


@pytest.mark.parametrize("name", ["pipeline", "local steps"])
@pytest.mark.long(but_every=2)
def test_every_group_has_its_buffers_before_free_memory_is_measured(cards, flags, tmp_path, name):
    for late, early in cards().call(groups_first_used_after_the_plan, words(*flags(CASES[name]), "--out", tmp_path)):
        assert not late and early.count("allreduce_") >= 2
        assert name != "pipeline" or early.count("send") == early.count("recv_") == 2


def test_flash_attention_is_told_the_longest_conversation_and_not_their_sum(cards, flags, model, chats, tmp_path):
    command = words(*flags(CASES["chats"]), "--batch-size 32 --max-steps 2 --out", tmp_path)
    assert 16 < max(cards().call(train_and_look, command)[0]["max_q"]) <= 128


@both_cards
@pytest.mark.long(but_every=2)
def test_eval_only_scores_an_export_as_the_cpu_does(cards, pool, trained, chats, tmp_path, card):
    command = words("--model", trained(card)[0] / "model", "--data", chats, "--eval-only --out", tmp_path)
    losses = []
    for ranks, device, options in ((cards(), "cuda", {"card": card}), (pool(2), "cpu", {})):
        ranks.call(train, [*command, "--device", device], **options)
        assert ("Simulated" in ranks.output) == (device == "cuda")
        losses.append(float(re.search(r"loss (\d+\.\d+)", ranks.output)[1]))
    assert losses[0] == pytest.approx(losses[1], rel=Case.tolerance)


@both_cards
@pytest.mark.long(but_every=2)
def test_a_dry_run_plans_for_the_card_and_writes_nothing(cards, flags, tmp_path, card):
    cards().call(train, words(*flags(CASES["qlora"]), "--dry-run --out", tmp_path / "out"), card=card)
    assert "Simulated sm_{}{}".format(*card) in cards().output
    assert not (tmp_path / "out").exists()


def run_command(ranks, script, arguments):
    """On rank 0 alone. Returns the bytes that it copied."""
    if ranks.rank == 0:
        with tempfile.TemporaryFile("w+") as output:  # a command wants a real file to write to
            with redirect_stdout(output), redirect_stderr(output):
                run_script(str(ROOT / script), *arguments)
            output.seek(0)
            print(output.read())
    return record.copied


@both_cards
@pytest.mark.long(but_every=2)
def test_generate_answers_on_the_card_as_on_the_cpu(cards, trained, card):
    out, answers, copied = trained(card)[0], {}, {}
    for device in ("auto", "cpu"):
        arguments = words(out, "--prompt cat --max-new-tokens 8 --temperature 0 --device", device)
        copied[device] = cards().call(run_command, "generate.py", arguments, card=card)[0].get("to card", 0)
        answers[device] = cards().output
    assert answers["auto"] == answers["cpu"] and answers["cpu"].strip()
    assert copied["auto"] >= sum(tensor.nbytes for tensor in weights(out).values()) > copied["cpu"] == 0


@both_cards
@pytest.mark.long(but_every=2)
def test_to_gguf_converts_the_export_and_leaves_the_card_alone(cards, trained, card):
    out = trained(card)[0]
    assert cards().call(run_command, "to_gguf.py", words(out), card=card)[0] == {}
    assert [file.read_bytes()[:4] for file in out.glob("gguf/*.gguf")] == [b"GGUF"]


def test_compare_shows_the_runs_of_both_cards(cards, trained, tmp_path):
    runs = [trained(card)[0] for card in CARDS.values()]
    cards().call(run_command, "compare.py", words(*runs, "--out", tmp_path / "curves.svg"))
    assert all(f"{summary(out)['val_loss']:.4f}" in cards().output for out in runs)
    assert "<svg" in (tmp_path / "curves.svg").read_text()


def count_ranks(ranks, flags):
    return launch.count_ranks(config.parse(flags), None)


def test_launch_counts_the_cards_and_refuses_one_that_torch_has_no_code_for(cards):
    assert cards().call(count_ranks, [])[0] == [2, 2]
    assert cards().call(count_ranks, ["--device", "cpu"])[0] == [2, 0]
    with pytest.raises(Refused, match="has no code for GPU 0"):
        cards().call(count_ranks, [], card=(6, 1))


# The rest tests the simulation itself.


def caught(mistake):
    with suppress(Mismatch):
        mistake()


def in_a_thread(mistake):
    thread = threading.Thread(target=caught, args=[mistake])
    thread.start()
    thread.join()


def after_a_collective(x, mistake):
    """Rank 1 is late, so rank 0's callback runs in a thread of gloo's."""
    time.sleep(0.2 * dist.get_rank())
    dist.all_reduce(x, async_op=True).get_future().then(lambda _: caught(mistake)).wait()


def in_backward(x, host):
    leaf = x.clone().requires_grad_()
    leaf.register_hook(lambda gradient: gradient * host)
    leaf.sum().backward()


def attend(device, bounds, longest=3):
    x = torch.ones(4, 2, 8, dtype=torch.bfloat16, device=device)
    return varlen.varlen_attn(x, x, x, bounds, bounds, longest, longest)


def mistakes(ranks):
    """Each with a part of the message that it must raise."""
    x, host, other = torch.ones(4, device=ranks.device), torch.ones(4), 1 - ranks.rank
    bounds = torch.tensor([0, 1, 4], dtype=torch.int32)
    return {
        "operation": ("aten.add", lambda: x + host),
        "tensor from numpy": ("aten.mul", lambda: x * torch.from_numpy(host.numpy())),
        "range": ("aten.add", lambda: x + torch.arange(4)),
        "list": ("aten.add", lambda: x + torch.tensor([1, 2, 3, 4])),
        "like one on the card": ("aten.add", lambda: x + torch.zeros_like(x, device="cpu")),
        "computed on the host": ("aten.add", lambda: x + torch.where(host > 0, 0.0, host)),
        "scalar that is written to": ("aten.add_", lambda: torch.zeros(()).add_(x.sum())),
        "scalar in a stack": ("aten.stack", lambda: torch.stack([x.sum(), host.sum()])),
        "indices on the card": ("aten.index", lambda: host[x.long()]),
        "embedding": ("aten.embedding", lambda: F.embedding(host.long(), x[:, None])),
        "gradient": ("gets a gradient on the host", lambda: setattr(x, "grad", host)),
        "generator": ("generator", lambda: torch.randn(4, device=x.device, generator=torch.Generator())),
        "numpy": ("numpy", lambda: x.numpy()),
        "another rank's card": (f"uses cuda:{other}", lambda: host.to(f"cuda:{other}")),
        "caught": ("aten.add", lambda: caught(lambda: x + host)),
        "thread": ("aten.add", lambda: in_a_thread(lambda: x + host)),
        "callback": ("aten.add", lambda: after_a_collective(x, lambda: x + host)),
        "backward": ("aten.mul", lambda: in_backward(x, host)),
        "custom operator": ("aten.sub", lambda: subtract(x, host)),
        "all-reduce": ("gives NCCL", lambda: dist.all_reduce(host)),
        "subgroup": ("gives NCCL", lambda: dist.broadcast(host, 0, dist.new_group([0, 1]))),
        "all-gather": ("gives NCCL", lambda: dist.all_gather_into_tensor(torch.ones(8), x)),
        "reduce-scatter": ("gives NCCL", lambda: dist.reduce_scatter_tensor(x[:2], host)),
        "isend": ("gives NCCL", lambda: dist.isend(host, other)),
        "batch": ("gives NCCL", lambda: dist.batch_isend_irecv([dist.P2POp(dist.irecv, host, other)])),
        "send over gloo": ("gives gloo", lambda: dist.send(x, other, ranks.control)),
        "bounds on the host": ("on the host", lambda: attend(x.device, bounds)),
        "bounds of 64 bits": ("int32", lambda: attend(x.device, bounds.to(x.device, torch.int64))),
        "longest sequence": ("a sequence has 3", lambda: attend(x.device, bounds.to(x.device), 2)),
    }


@torch.library.custom_op("simulated_card::subtract", mutates_args=())
def subtract(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a - b


def unnoticed_mistakes(ranks):
    unnoticed = {}
    for name, (message, mistake) in mistakes(ranks).items():
        try:
            strictly(mistake)
            unnoticed[name] = "passed"
        except Mismatch as error:
            if message not in str(error).splitlines()[0]:
                unnoticed[name] = str(error)
    return unnoticed


def test_what_a_card_refuses_is_refused(cards):
    assert cards().call(unnoticed_mistakes) == [{}, {}]


def allowed_mixtures(ranks):
    x, host = torch.arange(4.0, device=ranks.device), torch.ones(4, requires_grad=True)
    results = [x * torch.tensor(2.0), x[torch.tensor([1, 2])], torch.empty_like(x).copy_(host), copy.deepcopy(x)]
    (host.to(x.device) * x).sum().backward()
    dist.all_reduce(x, group=ranks.control)
    exchange = [dist.P2POp(dist.isend, x, 1 - ranks.rank), dist.P2POp(dist.irecv, torch.empty_like(x), 1 - ranks.rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    return [is_on_card(tensor) for tensor in (*results, subtract(x, x))], is_on_card(host.grad), str(x.device)


def test_what_a_card_allows_is_allowed(cards):
    assert cards().call(allowed_mixtures) == [[5 * [True], False, f"cuda:{rank}"] for rank in range(2)]


def device_of_a_tensor_under_meta(ranks):
    with torch.device("meta"):
        return torch.tensor([]).device.type


def test_the_meta_device_is_still_followed(cards):
    """transformers asks in this way whether it is on the meta device, and else leaves its rotary tables unfilled."""
    assert cards().call(device_of_a_tensor_under_meta)[0] == "meta"


def flash_and_plain_attention(ranks):
    q, k, v = torch.randn(3, 6, 2, 8, device=ranks.device).bfloat16()
    bounds = torch.tensor([0, 2, 6], dtype=torch.int32, device=ranks.device)
    flash = varlen.varlen_attn(q, k, v, bounds, bounds, 5, 5, window_size=(2, 0))
    seen = torch.block_diag(torch.ones(2, 2), torch.ones(4, 4)).tril().triu(-2).bool().to(ranks.device)
    plain = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), seen).transpose(0, 1)
    return (flash - plain).abs().max().item(), record.max_q


def test_flash_attention_keeps_to_its_bounds_and_its_window(cards):
    difference, max_q = cards().call(flash_and_plain_attention)[0]
    assert difference < 0.05 and max_q == [5]


def copy_and_read(ranks):
    x = torch.ones(10).to(ranks.device)
    x.to("cpu", non_blocking=True)
    torch.cuda.current_stream().synchronize()
    x.tolist(), x[0].item(), x[:2].cpu(), torch.ones(3).tolist()
    return record.copied, record.events


def test_the_record_has_the_copies_and_the_waits_in_order(cards):
    copied, events = cards().call(copy_and_read)[0]
    assert copied == {"to card": 40, "to host": 40 + 40 + 4 + 8}
    assert events == [["sync", "stream"], ["read", "tolist"], ["read", "item"], ["read", "cpu"]]


def train_with_a_planted_tensor(ranks, flags, where):
    def gradients(*arguments):
        loss, planted = train_ddp.gradients(*arguments), torch.zeros(())
        if where == "operation":
            planted += loss
        else:
            dist.all_reduce(planted, group=ranks.gradients)
        return loss

    train(ranks, flags, gradients=gradients)


@pytest.mark.parametrize(("where", "message"), [("operation", "aten.add_.*host"), ("collective", "allreduce_.*NCCL")])
@pytest.mark.long(but_every=2)
def test_a_planted_host_tensor_fails_a_run(cards, flags, tmp_path, where, message):
    with pytest.raises(AssertionError, match=f"Mismatch: .*{message}"):
        cards().call(train_with_a_planted_tensor, words(*flags(Case()), "--out", tmp_path), where)

"""The chunked loss against each model's own logits."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from harness import lined_up
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import loss
from config import Config
from data import collate
from model import LanguageModel, build_model
from modeling import architecture, probes
from modeling.derived import Derived

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_chunks():
    with mock.patch.object(loss, "chunk_rows", lambda device, vocab: 7):
        yield


def build(folder, dtype=torch.float32):
    cfg = Config(model=str(folder), seq_len=64)
    return build_model(cfg, architecture.configure(cfg, architecture.load_config(cfg), None), CPU, dtype, Derived())


def rows(*lengths):
    rng = np.random.default_rng(0)
    return [(rng.integers(0, 333, n + 1), np.append(rng.random(n - 1) < 0.6, True)) for n in lengths]


def assert_matches_own_logits(ours, theirs, micros, some):
    total = sum(ours(replace(micro, weight=1 / sum(wanted.sum() for _, wanted in some))) for micro in micros)
    plain = [(ids[:-1].tolist(), np.where(wanted, ids[1:], -100).tolist()) for ids, wanted in some]
    expected = reference.mean_loss(theirs, plain)
    for value in (total, expected):
        (3 * value).backward()  # not the forecast of 1
    torch.testing.assert_close(total, expected)
    found, wanted = ({name: p.grad for name, p in m.named_parameters()} for m in (ours.lm, theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "qwen2", "qwen3", "gpt_neox", "gemma2", "granite", "cohere", "phi", "bloom", "mixtral"]
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.long(but_every=2)
def test_loss_and_gradients_match_the_models_own_logits(model, family, packed):
    ours, some = build(model(family)), rows(30, 18, 12, 11, 10, 9)
    assert ours.traits.plain_head and ours.traits.packs == (family != "bloom")
    groups = lined_up(some, 64 * ours.traits.packs) if packed else [[[row] for row in some]]
    assert any(len(line) > 1 for lines in groups for line in lines) == (packed and family != "bloom")
    assert_matches_own_logits(ours, reference.load(model(family)), map(collate, groups), some)


def test_an_unknown_rule_for_the_logits_falls_back_to_the_models_own(model):
    def bend(module, args, output):
        output.logits = 40 * torch.tanh(output.logits / 40)  # invisible at a tiny model's own logits

    ours, theirs, some = reference.load(model("llama")), reference.load(model("llama")), rows(20, 9)
    for lm in (ours, theirs):
        lm.register_forward_hook(bend)
    traits = probes.examine("bent", ours, CPU)
    assert not traits.plain_head
    assert_matches_own_logits(LanguageModel(ours, traits), theirs, [collate([[row] for row in some])], some)


def test_unused_parameters_are_noticed(model):
    lm = reference.load(model("llama"))
    assert not probes.examine("llama", lm, CPU).has_unused
    lm.tower = torch.nn.Linear(2, 2)
    assert probes.examine("llama", lm, CPU).has_unused


def test_an_empty_micro_batch_gives_every_parameter_a_zero_gradient(model):
    ours = build(model("phi"))
    ours(collate([])).backward()
    assert all(not p.grad.any() for p in ours.parameters())


def test_the_head_runs_once_on_the_targets_alone_a_chunk_at_a_time(model):
    class Logits(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (333,) and result._base is None:
                heights.append(result.numel() // 333)
            return result

    ours, micro, heights = build(model("llama")), collate([[row] for row in rows(30, 30)]), []
    with Logits():
        ours(micro).backward()
    assert 7 in heights and set(heights) <= {*range(8), 32}  # 32 is the transposed weight
    hidden = torch.randn(50, 32, requires_grad=True)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: count_addmm}) as counter:
        loss.chunked_cross_entropy(hidden, ours.head, torch.zeros(50, dtype=torch.long)).backward()
    assert counter.get_total_flops() == 3 * 2 * 50 * 32 * 333  # forward, and the two products of backward


def count_addmm(total, a, b, out_shape=None):
    return 2 * a[0] * a[1] * b[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_with_large_activations_and_a_sum_beyond_fp16(dtype):
    """Unscaled, this head's gradient and the summed loss would both overflow fp16."""
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(16, 333), (300 * torch.rand(2000, 16)).requires_grad_()
    targets, weight = torch.zeros(2000, dtype=torch.long), torch.tensor(1 / 2000)
    expected = F.cross_entropy(head(hidden), targets, reduction="sum")
    with mock.patch.object(loss, "chunk_rows", lambda device, vocab: 1024), torch.autocast("cpu", dtype):
        found = loss.chunked_cross_entropy(hidden, head, targets, weight)
    assert expected > 65504 and found.item() == pytest.approx(expected.item(), rel=1e-2)
    ours, theirs = (torch.autograd.grad(x * weight, [hidden, head.weight, head.bias]) for x in (found, expected))
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 0.1 * b.norm()


def test_gelu_is_fused_and_attention_is_sdpa(model):
    lm = build(model("gpt2")).lm
    assert type(lm.transformer.h[0].mlp.act) is torch.nn.GELU and lm.config._attn_implementation.startswith("sdpa")
    assert lm.config.activation_function == "gelu_new"  # other programs read the saved config


@pytest.mark.parametrize(("dtype", "multiplier", "cap"), [(torch.float32, 0.5, 2.0), (torch.bfloat16, 1.0, None)])
@pytest.mark.slow
@pytest.mark.long
def test_the_fused_loss_matches_plain_cross_entropy(dtype, multiplier, cap):
    """Two chunks, the second ending inside a tile, and a vocabulary that 16 bits pad."""
    torch.manual_seed(0)
    head, hidden, targets = (
        torch.nn.Linear(16, 333),
        torch.randn(200, 16, requires_grad=True),
        torch.randint(333, (200,)),
    )
    logits = head(hidden) * multiplier
    expected = F.cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets, reduction="sum")
    with mock.patch.object(loss, "fused_rows", lambda *_: 128), torch.autocast("cpu", enabled=dtype != torch.float32):
        found = loss.chunked_cross_entropy(hidden, head, targets, None, multiplier, cap, fused=True)
    ours, theirs = ([x, *torch.autograd.grad(3 * x, [hidden, head.weight, head.bias])] for x in (found, expected))
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < (1e-5 if dtype == torch.float32 else 1e-2) * b.norm()


def test_evaluation_keeps_the_small_chunks_under_compile():
    head, hidden, targets = torch.nn.Linear(16, 333), torch.randn(20, 16), torch.randint(333, (20,))
    with (
        mock.patch.object(loss, "fused_rows", lambda *_: 64),
        mock.patch.object(loss, "score", wraps=loss.score) as score,
        torch.no_grad(),
    ):
        loss.chunked_cross_entropy(hidden, head, targets, fused=True)
    assert [len(call.args[0]) for call in score.call_args_list] == [7, 7, 6]


def test_a_tied_embeddings_gradient_is_added_up_in_place(model):
    """A second copy of GPT-2's takes 154 MB, and 1.4% of a step."""
    ours = build(model("gpt2"))
    total = ours(collate([[row] for row in rows(30, 18)]))
    with torch.profiler.profile(record_shapes=True) as profile:
        total.backward()
    sums = [event.name for event in profile.events() if event.input_shapes[:2] == [[333, 32]] * 2]
    assert "aten::add_" in sums and "aten::add" not in sums


@pytest.mark.parametrize(("frozen", "passes"), [(True, 1), (False, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 4e-3)])
def test_losses_by_target_have_autograds_gradients_under_any_weights(frozen, passes, dtype, tolerance):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(16, 40).requires_grad_(not frozen), torch.randn(20, 16, requires_grad=True)
    targets, weights = torch.randint(40, (20,)), 100 * torch.randn(20)
    leaves = [hidden] if frozen else [hidden, *head.parameters()]
    plain = F.cross_entropy(3 * torch.tanh(2 * head(hidden) / 3), targets, reduction="none")
    with mock.patch.object(loss, "product", wraps=loss.product) as logits:
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            ours = loss.losses_by_target(hidden, head, targets, 2.0, 3.0)
        found = [ours, *torch.autograd.grad(ours, leaves, weights)]
    assert logits.call_count == 3 * passes  # there are three chunks
    for mine, expected in zip(found, [plain, *torch.autograd.grad(plain, leaves, weights)], strict=True):
        assert (mine - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("at_once", [1, 3, 7, 20])
def test_the_softmax_may_take_a_part_of_a_chunk_at_a_time(at_once):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 50), torch.randn(18, 8, requires_grad=True)
    targets, weights, inputs = torch.randint(50, (18,)), torch.randn(18), (hidden, head.weight, head.bias)
    expected = F.cross_entropy(head(hidden), targets, reduction="none")
    with mock.patch.object(loss, "softmax_rows", return_value=at_once):
        found = loss.losses_by_target(hidden, head, targets, 1.0, None)
        torch.testing.assert_close(*([x, *torch.autograd.grad(x, inputs, weights)] for x in (found, expected)))

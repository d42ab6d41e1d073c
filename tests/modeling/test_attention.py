"""Attention without masks gives what transformers gives with them. Flash's kernel is the one thing mocked."""

from unittest import mock

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
from counts import fresh_compiler
from test_loss import CPU, assert_matches_own_logits, build, rows

from data import collate
from modeling import attention, probes, sdpa
from modeling.compiling import Compiled


def plain(q, k, v, bounds, scale, left, key_bounds=None):
    """Flash's documented rule, pair by pair: token i sees tokens i - left to i of its own sequence.

    Where a sequence has more keys than queries, their ends are aligned.
    """
    key_bounds, place, key_place = bounds if key_bounds is None else key_bounds, *map(torch.arange, (len(q), len(k)))
    sequence = torch.bucketize(place, bounds.long(), right=True)
    back = (place + (key_bounds - bounds)[sequence])[:, None] - key_place
    seen = sequence[:, None] == torch.bucketize(key_place, key_bounds.long(), right=True)
    seen &= (back >= 0) & (back <= (left if left >= 0 else len(k)))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).float() for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k) * (scale or q.shape[2] ** -0.5)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~seen, -torch.inf).softmax(2), v).to(q.dtype).contiguous()


@pytest.fixture
def flash():
    """torch's varlen_attn runs as it is, down to the two CUDA operators. flash.spoil makes them wrong."""
    state = mock.Mock(calls=0, spoil=1.0)

    def forward(q, k, v, bounds, key_bounds, most, most_keys, dropout, causal, debug, **options):
        assert q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2 and bounds.dtype == torch.int32
        assert bounds[-1] == len(q) and bounds.diff().max() <= most and options["window_size_right"] == 0
        assert key_bounds[-1] == len(k) and key_bounds.diff().max() <= most_keys
        state.calls += 1
        out = plain(q, k, v, bounds, options.get("scale"), options["window_size_left"], key_bounds)
        return out, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))

    def backward(grad, q, k, v, out, lse, bounds, key_bounds, *rest, **options):
        settings = bounds, options.get("scale"), options["window_size_left"], key_bounds
        return tuple(state.spoil * x for x in torch.func.vjp(lambda *qkv: plain(*qkv, *settings), q, k, v)[1](grad))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(sdpa, "has_flash", lambda *_: True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield state


def one_line(some):
    return [collate([some], packed=True)]


WINDOWED = {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "changes"), [("gpt2", {}), ("llama", {}), ("qwen3", WINDOWED), ("mixtral", {"sliding_window": 8})]
)
def test_one_line_longer_than_the_context_matches_the_reference(model, family, changes):
    ours, some = build(model(family, **changes)), rows(60, 50, 30, 9, 1)
    assert ours.unmasked and {kind[-1] for kind in ours.traits.unmasked} >= ({8} if changes else {0})
    assert_matches_own_logits(ours, reference.load(model(family, **changes)), one_line(some), some)


def test_a_window_holds_in_plain_text_too(model):
    ours, some = build(model("qwen3", **WINDOWED)), rows(30, 30)
    assert_matches_own_logits(ours, reference.load(model("qwen3", **WINDOWED)), [collate([[r] for r in some])], some)


def test_a_window_that_attention_is_not_told_of_keeps_its_mask(model):
    lm = reference.load(model("qwen3", **WINDOWED))
    lm.model.layers[1].self_attn.sliding_window = None
    traits = probes.examine("it", lm, CPU)
    assert traits.packs and not traits.unmasked and lm.config._attn_implementation == "eager"
    lm.set_attn_implementation("sdpa")
    assert not probes.examine("it", lm, CPU).unmasked
    lm.model.layers[1].self_attn.sliding_window = 8
    assert probes.examine("it", lm, CPU).unmasked


def test_a_users_own_call_of_the_model_still_keeps_conversations_apart(model):
    ours, (micro,) = build(model("llama")), one_line(rows(9, 7))
    logits = ours.lm(input_ids=micro.inputs, position_ids=micro.positions, use_cache=False).logits
    torch.testing.assert_close(logits[:, 9:], reference.load(model("llama"))(micro.inputs[:, 9:]).logits)


def loss_and_gradient(ours, micros):
    with torch.autocast("cpu", torch.bfloat16):
        loss = ours(*micros)
    return loss, torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(ours.parameters()))])


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("qwen3", WINDOWED)])
def test_the_variable_length_kernel_takes_packed_chats_with_no_mask(model, flash, family, changes):
    ours, micros = build(model(family, **changes), torch.bfloat16), one_line(rows(40, 20, 3))
    flash.calls = 0
    with mock.patch.object(F, "scaled_dot_product_attention", side_effect=AssertionError):
        fast = loss_and_gradient(ours, micros)
    assert flash.calls == 2  # one for each layer
    ours.varlen = False
    for found, expected in zip(fast, loss_and_gradient(ours, micros), strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("spoil", "why"), [(1.5, "its results differ"), (None, "unsupported operand")])
def test_a_kernel_that_differs_or_fails_is_dropped_with_a_note(model, flash, capsys, spoil, why):
    flash.spoil = spoil
    assert not build(model("llama"), torch.bfloat16).varlen
    assert f"variable-length attention is not used ({why}" in capsys.readouterr().out


def test_the_loop_as_one_operator_has_the_loops_gradients():
    q, k, v = (torch.randn(20, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    bounds, grad = torch.tensor([0, 12, 13, 20]), torch.randn(20, 4, 8)
    found, expected = sdpa.opaque_loop(q, k, v, bounds, 0.3, 5), plain(q, k, v, bounds, 0.3, 4)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, (q, k, v), grad)] for out in (found, expected)))


@pytest.mark.parametrize("mask", [None, attention.layout(()), attention.layout((0, 4, 16))])
@pytest.mark.parametrize("has_flash", [False, True])
def test_keys_are_repeated_on_a_gpu_without_flash(mask, has_flash):
    """Or SDPA falls back to its math kernel, which keeps a score for every pair of tokens."""
    q, k, v = (torch.empty(1, heads, 16, 8, device="meta") for heads in (4, 2, 2))
    with (
        mock.patch.object(sdpa, "has_flash", lambda *_: has_flash),
        mock.patch.object(F, "scaled_dot_product_attention", side_effect=lambda q, *_, **more: q) as called,
    ):
        attention.attend(mock.Mock(num_key_value_groups=2, is_causal=True), q, k, v, mask)
    assert {call.args[1].shape[1] for call in called.call_args_list} == {2 if has_flash else 4}


@pytest.mark.slow
@pytest.mark.long
def test_the_variable_length_kernel_compiles_into_the_blocks_one_graph(model, flash):
    ours, graphs = build(model("llama"), torch.bfloat16), []
    batches = [one_line(rows(*lengths)) for lengths in ((40, 20, 3), (32,), (9, 9, 9, 5))]
    eager = [loss_and_gradient(ours, micros) for micros in batches]

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with fresh_compiler(backend=backend):
        compiled = Compiled(64)
        for block in ours.lm.model.layers:
            compiled.take_over(block)
        for micros, plain_way in zip(batches, eager, strict=True):
            for found, expected in zip(loss_and_gradient(ours, micros), plain_way, strict=True):
                assert (found - expected).norm() < 0.02 * expected.norm()
    assert len(graphs) == 1 and "varlen_attn" in graphs[0]


def test_sparse_attention_stays_sparse(tmp_path):
    """The probes' few tokens are all within the indexer's top-k, so they cannot show this."""
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    sizes |= {"index_topk": 8, "index_head_dim": 8, "index_n_heads": 2, "num_key_value_heads": 4}
    with mock.patch.dict(tiny.FAMILIES, deepseek_v32=tiny.LLAMA):
        folder = tiny.save("deepseek_v32", tmp_path, **sizes)
    ours, some = build(folder), rows(30)
    ids = torch.from_numpy(some[0][0][None, :-1])
    expected = reference.load(folder)(input_ids=ids).logits[0, some[0][1]]
    micro = collate([some])
    torch.testing.assert_close(ours(micro), F.cross_entropy(expected, micro.targets, reduction="sum"))

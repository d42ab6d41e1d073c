"""Frozen blocks that come from host memory give the losses and gradients of a model that is all on the card."""

from unittest import mock

import pytest
import torch
from harness import column, weights, words
from simulated_card import RTX_20XX, RTX_30XX
from simulated_tensors import record
from test_simulated_card import cards  # noqa: F401
from worker import saving, train

import train_ddp
from modeling import streaming

pytestmark = pytest.mark.slow
LAYERS = 8


def streamed(ranks, flags, savers):
    """The most blocks that were on the card at once, and the copies of a block that a micro-batch took."""
    seen, turn_to, fetch = {"most": 0, "copies": 0, "late": 0}, streaming.Streamer.turn_to, streaming.Block.fetch

    def turning(streamer, number, direction):
        seen["late"] += streamer.current is not None and streamer.blocks[number].arrival is None
        turn_to(streamer, number, direction)
        seen["most"] = max(seen["most"], sum(block.buffer.untyped_storage().size() > 0 for block in streamer.blocks))

    def fetching(block, stream):
        seen["copies"] += block.arrival is None
        fetch(block, stream)

    def gradients(*arguments):
        events = len(record.events)
        loss = train_ddp.gradients(*arguments)
        seen["reads"] = [event for event in record.events[events:] if event[0] == "read"]
        return loss

    with (
        saving(**savers),
        mock.patch.object(streaming.Streamer, "turn_to", turning),
        mock.patch.object(streaming.Block, "fetch", fetching),
    ):
        train(ranks, flags, **({} if "--pipeline" in flags else {"gradients": gradients}))
    return seen


QLORA = "--lora 4 --quantize 4bit"


@pytest.mark.parametrize(
    ("family", "ranks", "flags", "savers", "card"),
    [
        ("llama", 1, "--lora 4", {"streamed": 3}, RTX_30XX),
        ("llama", 1, QLORA, {"streamed": 5, "recomputed": LAYERS, "inputs_on_host": True}, RTX_30XX),
        ("llama", 2, f"{QLORA} --pipeline 2 --pipeline-layers 4 4", {"streamed": 3, "recomputed": 4}, RTX_30XX),
        ("llama", 2, "--lora 4", {"streamed": LAYERS}, RTX_20XX),
        ("mixtral", 1, f"{QLORA} --lora-targets attention", {"streamed": 6, "recomputed": LAYERS}, RTX_30XX),
        ("llama", 1, f"{QLORA} --compile", {"streamed": 4, "recomputed": LAYERS}, RTX_30XX),
        ("gpt2", 2, "--lora 4 --shard optimizer", {"streamed": 4, "recomputed": 3}, RTX_30XX),
    ],
)
@pytest.mark.long(but_every=7)
def test_streaming_changes_no_loss_and_no_gradient(cards, model, text, tmp_path, family, ranks, flags, savers, card):  # noqa: F811
    deep = model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": LAYERS})
    shape = "--seq-len 16 --batch-size 4 --micro-batch-size 2 --max-steps 3 --lr 1e-2 --shares equal --val-fraction 0.1"
    command, out = words("--model", deep, "--data", text, shape, flags, "--samples 0"), tmp_path / "streamed"
    cards(ranks).call(streamed, words(*command, "--stop-after 1 --out", out), savers, card=card)
    for seen in cards(ranks).call(streamed, words(*command, "--out", out), savers, card=card):
        assert seen["most"] == streaming.AT_ONCE and seen["copies"] > savers["streamed"]
        torch_waits = savers.get("inputs_on_host") and torch.__version__ < "2.13"  # in its save_on_cpu
        assert family == "mixtral" or torch_waits or not seen.get("reads")
    cards(ranks).call(streamed, words(*command, "--out", tmp_path / "whole"), savers | {"streamed": 0}, card=card)
    for key in ("loss", "grad_norm"):
        assert column(out, key) == column(tmp_path / "whole", key)
    torch.testing.assert_close(weights(out), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.long
def test_every_block_but_the_first_is_on_its_way_before_it_is_needed(cards, model, text, tmp_path):  # noqa: F811
    never_probed = model("llama", seed=7, num_hidden_layers=LAYERS)
    command = words("--model", never_probed, "--data", text, QLORA, "--out", tmp_path)
    command += words("--seq-len 16 --batch-size 4 --micro-batch-size 2 --max-steps 2 --val-fraction 0.1 --samples 0")
    (seen,) = cards(1).call(streamed, command, {"streamed": 5, "recomputed": LAYERS})
    assert seen["late"] == 1 < seen["copies"]  # after the one probe at start-up whose forward has no backward


@pytest.mark.parametrize("count", [1, 2**20, 2**20 + 1, 441_450_496])
def test_pinned_pieces_waste_at_most_a_mebibyte(count):
    sizes = list(streaming.pieces(count))
    assert sum(sizes) == count and sum(1 << (size - 1).bit_length() for size in sizes) - count <= 2**20

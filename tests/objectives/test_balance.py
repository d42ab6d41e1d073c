"""--balance-loss is transformers' own, over the whole batch, however that is split."""

import pytest
import reference
import torch
from harness import Refused, assert_follows, assert_same_to_rounding, column, summary
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

pytestmark = pytest.mark.slow


def balanced_run(lm, rows, weight):
    optimizer, losses, norms = reference.adamw(lm), [], []
    for number, batch in enumerate(reference.batches(rows, 6, 3), 1):
        for group in optimizer.param_groups:
            group["lr"] = reference.rate(number, 3, 1e-2, 1)
        optimizer.zero_grad()
        by_row = [lm(torch.tensor([inputs]), output_router_logits=True).router_logits for inputs, _ in batch]
        balance = load_balancing_loss_func(tuple(map(torch.cat, zip(*by_row, strict=True))), 4, 2)
        loss = reference.mean_loss(lm, batch)
        (loss + weight * balance).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0).item())
        optimizer.step()
    return losses, norms, balance.item()


@pytest.mark.parametrize(
    ("size", "way"),
    [
        (1, "--activation-checkpointing"),
        (3, "--shares 3,1,0"),
        (2, "--shard model"),
        (4, "--pipeline 2"),
        (2, "--lora 4 --lora-targets all"),
    ],
)
@pytest.mark.long(but_every=5)
def test_it_matches_transformers_on_the_whole_batch(pool, short, model, text, tmp_path, size, way):
    pool(size).train(tmp_path, *short(model("mixtral")), "--balance-loss 5", way)
    lm = reference.load(model("mixtral"))
    lm = reference.with_adapters(lm, 4) if "lora" in way else lm
    losses, norms, balance = balanced_run(lm, reference.cut(reference.stream(model("mixtral"), text), 16), 5)
    assert_follows(tmp_path, losses, norms)
    assert summary(tmp_path)["balance_loss"] == pytest.approx(balance, rel=1e-5)


def test_neither_packing_nor_loss_scaling_changes_it(pool, short, model, chats, tmp_path):
    flags = (*short(model("mixtral")), "--data", chats, "--seq-len 128 --balance-loss 5")
    apart = pool(1).train(tmp_path / "apart", *flags, "--micro-batch-size 1")
    assert_same_to_rounding(pool(2).train(tmp_path / "packed", *flags, "--micro-batch-size 3"), apart)
    scaled = pool(1).train(tmp_path / "fp16", *flags, "--precision fp16 --max-steps 1")
    assert column(scaled, "grad_norm")[0] == pytest.approx(column(apart, "grad_norm")[0], rel=0.03)


def test_a_dense_model_is_refused(pool, job, tmp_path):
    with pytest.raises(Refused, match="no mixture of experts"):
        pool(1).train(tmp_path, *job, "--balance-loss 0.01")

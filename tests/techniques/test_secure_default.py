"""Between PCs, no client's update can be read unless the clients have said that it may."""

import json
import sys
from unittest import mock

import pytest
import tiny
import torch
from harness import Refused, assert_identical, summary, words
from test_federated import federated, sites  # noqa: F401
from test_rounds import as_pcs, is_uniform

import checkpoint
from system import checksums
from tokenizing import tokens

pytestmark = pytest.mark.slow


def tapped(ranks, flags, folder):
    """As PCs. Returns, for each update that this client has sent, whether it looks like noise."""
    looks, real = [], torch.distributed.all_reduce

    def all_reduce(tensor, *arguments, **options):
        if tensor.numel() > 5000:
            looks.append(tensor.dtype == torch.int32 and bool(is_uniform(tensor)))
        return real(tensor, *arguments, **options)

    with mock.patch.object(torch.distributed, "all_reduce", all_reduce):
        as_pcs(ranks, flags, folder)
    return looks


def test_three_pcs_mask_their_updates_unless_they_opt_out(pool, federated, tmp_path):  # noqa: F811
    pytest.importorskip("cryptography")
    assert pool(3).call(tapped, words(*federated, "--stop-after 3"), tmp_path) == 3 * [[True]]
    assert pool(3).call(tapped, words(*federated), tmp_path) == 3 * [[True, True]]
    assert_identical(tmp_path / "pc0", pool(3).train(tmp_path / "asked", *federated, "--secure-sum"))
    flags = words(*federated, "--no-secure-sum --stop-after 3")
    assert pool(3).call(tapped, flags, tmp_path / "open") == 3 * [[False]]
    assert pool(3).call(tapped, words(*federated, "--stop-after 6"), tmp_path / "open") == 3 * [[True]]


def without_the_extra(ranks, *arguments):
    with mock.patch.dict(sys.modules, cryptography=None):
        as_pcs(ranks, *arguments)


def test_what_cannot_be_masked_is_refused(pool, federated, tmp_path):  # noqa: F811
    with pytest.raises(Refused, match="3 clients or more, not 2.* --epsilon 8, or add --no-secure-sum"):
        pool(2).call(as_pcs, words(*federated), tmp_path)
    with pytest.raises(Refused, match="--outer-bits rules out secure aggregation.* --no-secure-sum"):
        pool(3).call(as_pcs, words(*federated, "--outer-bits 2"), tmp_path)
    with pytest.raises(Refused, match="secure aggregation .* pip install cryptography"):
        pool(3).call(without_the_extra, words(*federated), tmp_path)
    assert not list(tmp_path.glob("pc*/*"))


@pytest.mark.long
def test_two_private_clients_need_no_masks(pool, federated, tmp_path):  # noqa: F811
    pytest.importorskip("opacus")
    (tmp_path / "notes.jsonl").write_text("\n".join(json.dumps({"text": tiny.text(1, n)}) for n in range(20)))
    flags = words(*federated, "--lora 2 --noise-multiplier 3 --max-steps 3 --data", tmp_path / "notes.jsonl")
    pool(2).call(as_pcs, flags, tmp_path)
    assert summary(tmp_path / "pc0")["epsilon"] > 0 and "not masked, but noised" in pool(2).output


def as_the_last_release(ranks, flags, folder):
    with mock.patch.object(tokens, "VERSION", 3):
        as_pcs(ranks, [*flags, "--no-secure-sum"], folder)


def test_a_run_that_an_earlier_release_paused_goes_on_unmasked(pool, federated, tmp_path):  # noqa: F811
    pool(2).call(as_the_last_release, words(*federated, "--stop-after 3"), tmp_path)
    state = json.loads((file := tmp_path / "pc0/checkpoints/step-3/state.json").read_text())
    del state["settings"]["no_secure_sum"]
    file.write_text(json.dumps(state))
    checksums.write(file.with_name(checkpoint.SUMS))
    for pause in ("--stop-after 6", ""):
        assert pool(2).call(tapped, words(*federated, pause), tmp_path) == 2 * [[False]]
    pool(2).call(as_the_last_release, words(*federated), tmp_path / "unbroken")
    assert_identical(tmp_path / "pc0", tmp_path / "unbroken/pc0")

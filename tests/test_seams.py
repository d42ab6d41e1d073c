"""What the loop promises to whoever copies it: one technique, no hidden locks, and causes that are not words."""

import threading
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from harness import Refused, words
from worker import train

import checkpoint
import train_ddp
from config import Config
from data import collate
from errors import Cause, Diverged, Stopped, UserError
from modeling.derived import Derived
from system.failures import diagnose
from system.state_lock import StateLock
from technique import Plain


def techniques_built(ranks, flags):
    """How many objects there are, how often they are initialized, and whether the loop's has the Job's own Config."""
    jobs = []
    with mock.patch.object(Plain, "__init__", autospec=True, side_effect=Plain.__init__) as built:
        train(ranks, flags, before_loading=jobs.append)
    objects = {id(call.args[0]) for call in built.call_args_list}
    return len(objects), built.call_count, jobs[0].technique.cfg is jobs[0].objective.cfg is jobs[0].cfg


@pytest.mark.parametrize("way", ["", "--pipeline 2", "--local-steps 2"])
def test_a_technique_is_built_for_the_typed_flags_and_for_the_resolved_ones_and_never_changes(pool, job, tmp_path, way):
    assert pool(2).call(techniques_built, words(*job, way, "--max-steps 2 --out", tmp_path)) == [[2, 2, True]] * 2


def test_a_config_holds_nothing_that_the_start_up_works_out():
    assert vars(Config()).keys().isdisjoint(vars(Derived()))


def never_looking_at_the_tensors(ranks, flags):
    train(ranks, flags, save=lambda *_: None, export=lambda *_: None)


@pytest.mark.long(but_every=3)
@pytest.mark.parametrize("way", ["--shard optimizer", "--pipeline 2", "--local-steps 1"])
def test_a_save_that_ignores_the_state_keeps_no_rank_waiting(pool, job, tmp_path, way):
    flags = words(*job, way, "--max-steps 2 --save-every 1 --out", tmp_path)
    pool(2).call(never_looking_at_the_tensors, flags, seconds=60)
    assert "finished at step 2" in pool(2).output and not checkpoint.listed(tmp_path)


def can_save(state_lock):
    """Whether a thread that saves in an emergency would get the lock now."""
    found = []
    thread = threading.Thread(target=lambda: found.append(state_lock.hold_for_good()), daemon=True)
    thread.start()
    thread.join(1)
    return found == [True]


def test_an_emergency_save_waits_for_a_change_but_not_for_its_waits():
    with (state_lock := StateLock()).changing():
        assert not can_save(state_lock)
    with pytest.raises(ConnectionError), (state_lock := StateLock()).changing(), state_lock.waiting():
        raise ConnectionError
    assert can_save(state_lock)


@pytest.mark.parametrize(("error", "whole"), [(RuntimeError, False), (Stopped, True)])
def test_a_change_that_fails_is_never_saved(error, whole):
    with pytest.raises(error), (state_lock := StateLock()).changing():
        raise error
    assert can_save(state_lock) == whole


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (UserError("cannot read 'training diverged.txt'"), Cause.ERROR),
        (UserError("notes.txt, line 3: rank 1 has been silent for a CUDA error"), Cause.ERROR),
        (Diverged("the loss is not finite"), Cause.DIVERGED),
        (torch.distributed.DistNetworkError("Connection reset"), Cause.LOST),
        (RuntimeError("CUDA error: unspecified launch failure"), Cause.CRASHED),
    ],
)
def test_a_users_words_in_a_message_do_not_choose_the_recovery(error, cause):
    assert diagnose(error)[1] == cause


def locked_in_after_step(ranks, flags):
    """As for a technique of a user's that, like local steps, waits for other PCs there."""
    locked = []

    def after_step(outcome):
        locked.append(ranks.peers.state_lock.is_mine)
        return outcome

    for each_step in (True, False):
        with mock.patch.object(Plain, "all_reduces_each_step", each_step):
            train(ranks, flags, after_step=after_step)
    return locked


def test_a_technique_that_waits_between_steps_does_not_do_so_with_the_lock(pool, job, tmp_path):
    assert pool(1).call(locked_in_after_step, words(*job, "--max-steps 1 --overwrite --out", tmp_path)) == [
        [True, False]
    ]


def averaging_over_rows(ranks, flags):
    with mock.patch("objectives.distillation.Distillation.mean_over_rows", True):
        train(ranks, flags)


def with_a_loader_of_its_own(ranks, flags):
    train(ranks, flags, batches=lambda job, loader, done: train_ddp.batches(job, replace(loader, annotate=None), done))


def compiling_on_one_rank(ranks, flags):
    train(ranks, [*flags, *["--compile"] * ranks.rank])


@pytest.mark.parametrize(
    ("function", "flags", "said"),
    [
        (averaging_over_rows, "--local-steps 2", "--teacher ties a step's rows together"),
        (with_a_loader_of_its_own, "", "would leave the objective out"),
        (compiling_on_one_rank, "--lean", "differ in --compile"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(pool, job, model, tmp_path, function, flags, said):
    with pytest.raises(Refused, match=said):
        pool(2).call(function, words(*job, "--teacher", model("llama"), flags, "--max-steps 2 --out", tmp_path))


def test_the_hosts_copy_of_the_inputs_is_not_used_once_they_have_changed():
    micro = collate([[(np.arange(5), np.ones(4, dtype=bool))]]).to(torch.device("meta"))
    assert micro.host_inputs.tolist() == [[0, 1, 2, 3]] and replace(micro, inputs=micro.inputs + 1).host_inputs is None
    micro.inputs.add_(1)
    assert micro.host_inputs is None

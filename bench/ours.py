"""One rank that measures cases in turn, in one process, since starting one is slow and bench/gpu.sh has minutes.

    torchrun --nproc_per_node=N bench/ours.py CASES.json [--backend gloo]

It times steps and nothing else, so it saves and exports nothing. A peer's case is handed to peers.py.
"""

import gc
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import Case, Result, measured, read_json, summary, words

import config
import control
import train_ddp
from planning.devices import LIBRARIES
from planning.objective_choice import with_objective
from system import checksums, memory


def measure(ranks: control.Ranks, case: Case) -> Result:
    flags, marks = case.our_flags(), []
    if case.cap:  # A card of just that size has a little less free.
        flags += words("--memory-gb", min(case.cap, memory.free_memory(ranks.device) / 2**30))

    def only_steps(given: Any, job: Any) -> Any:
        """Change the strategy once it has its technique and objective, which bring saving and scoring of their own."""
        strategy = with_objective(given, job)

        def before_first_step(*arguments: Any) -> None:
            marks.append(time.process_time())
            strategy.before_first_step(*arguments)

        def after_step(outcome: Any) -> Any:
            marks.append(time.process_time())
            return strategy.after_step(outcome)

        timed = replace(strategy, before_first_step=before_first_step, after_step=after_step)
        return replace(timed, state=lambda *_: (), export=lambda *_: None)

    # Billions of parameters take longer to hash than to train, and what is not saved needs no room on the disk.
    with (
        mock.patch("planning.prepare.with_objective", only_steps),
        mock.patch.object(checksums, "remembered_sha256", return_value=64 * "0"),
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=2**50)),
    ):
        train_ddp.train(config.parse(flags), ranks)
    found, facts = measured(Path(case.out), case.warm_up), summary(Path(case.out))
    if case.dpo:  # As for TRL, it is in pairs a CPU second and counts the scoring by the reference.
        found["speed"] = case.steps * case.batch / (marks[-1] - marks[0])
    # The allocator's peak has neither the libraries' work space nor NCCL's buffers, so the plan leaves them out here.
    unseen = LIBRARIES["cuda"] / 2**20 if case.device == "cuda" else 0
    columns = [facts[key] for key in ("micro_batch_size", "planned_memory_mb", "peak_memory_mb", "reserved_memory_mb")]
    by_rank = [(rows, planned - unseen, *peaks) for rows, planned, *peaks in zip(*columns, strict=True)]
    return found | {"plan": max(by_rank, key=lambda rank: abs(rank[1] / rank[2] - 1))}


def start_afresh(device: torch.device) -> None:
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.reset_peak_memory_stats()


def main() -> None:
    cases, rank = [Case(**each) for each in read_json(Path(sys.argv[1]))], int(os.environ.get("RANK", "0"))
    if cases[0].device == "cpu":
        torch.compiler.set_stance(force_backend="eager")  # The graphs are traced, but no C++ is built.
    line = control.Peers(rank, rank, cases[0].ranks, 120)
    with control.errors_end_all_ranks(line):
        ranks = train_ddp.connect(config.parse(["--device", cases[0].device, *sys.argv[2:]]), line)
        for case in cases:
            line.gather()
            start_afresh(ranks.device)
            if case.side.startswith("hometrain"):
                result = measure(ranks, case)
            else:
                import peers  # Trainer's imports would add to hometrain's resident memory.

                result = peers.measure(case)
            if rank == 0:
                case.report(result)


if __name__ == "__main__":
    main()

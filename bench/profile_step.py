"""Where a step of the main job goes, and this machine's rate for large matrix products in the same run.

    export GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0   # as launch.py does
    torchrun --nproc_per_node=2 bench/profile_step.py --data book.txt --batch-size 4 --micro-batch-size 2 \\
        --max-steps 3 --val-fraction 0 --overwrite --out /tmp/profile
"""

import sys
import time
from dataclasses import replace
from typing import Any

import torch
from common import ROOT, table

sys.path.insert(0, str(ROOT))

import train_ddp  # noqa: E402
from planning.pace import operations_per_second  # noqa: E402
from strategy import Outcome  # noqa: E402

PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")
profiler = torch.profiler.profile(record_shapes=True)
began: list[float] = []


def operations(event: Any) -> int:
    (rows, inner), (_, columns) = (shape[-2:] for shape in event.input_shapes[event.key.startswith("aten::add") :][:2])
    return int(2 * rows * inner * columns * event.count)


def report(seconds: float) -> None:
    ceiling = operations_per_second(torch.device("cpu"), torch.float32)  # every rank at once, as in a step
    if torch.distributed.get_rank():
        return
    products = [event for event in profiler.key_averages(group_by_input_shape=True) if event.key in PRODUCTS]
    work, spent = sum(map(operations, products)), sum(event.self_cpu_time_total for event in products) / 1e6
    others = sorted((e for e in profiler.key_averages() if e.key not in PRODUCTS), key=lambda e: -e.self_cpu_time_total)
    parts = [("matrix products", spent), *((event.key, event.self_cpu_time_total / 1e6) for event in others[:9])]
    table(["part", "seconds", "share"], [[name, f"{took:.2f}", f"{took / seconds:.0%}"] for name, took in parts])
    print(f"the step: {seconds:.1f} s; its products ran at {work / spent / 1e9:.0f} GFLOP/s")
    print(f"the ceiling: {ceiling / 1e9:.0f} GFLOP/s, at which they alone would take {work / ceiling:.1f} s")


def after_step(outcome: Outcome) -> Outcome:
    if outcome.step == 2:  # the heap has stopped growing
        profiler.start()
        began.append(time.perf_counter())
    elif outcome.step == 3:
        seconds = time.perf_counter() - began[0]
        profiler.stop()
        report(seconds)
    return outcome


if __name__ == "__main__":
    train_ddp.main(replace(train_ddp.PLAIN_DDP, after_step=after_step))

"""One rank of a pool: joins the process groups once, then runs whatever the tests send."""

import gc
import importlib
import io
import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

sys.path.extend(map(str, [Path(__file__).parent.parent / "bench", *Path(__file__).parent.glob("*/")]))
sys.path.insert(0, str(Path(__file__).parent.parent))

import config
import control
import train_ddp
from system import hardware
from system import peers as peers_module
from system.failures import explain


def train(ranks, flags, **entries):
    """A run, with some entries of the strategy replaced by a test's own."""
    train_ddp.train(config.parse(flags), ranks, replace(train_ddp.PLAIN_DDP, **entries))


def saving(**savers):
    """Have the plan choose these memory savers, which it would not for a model that fits."""
    return mock.patch("planning.search.with_savers", lambda technique, team, rank, load, *_: load.saving(**savers))


def call(ranks, module, name, arguments):
    with redirect_stdout(io.StringIO()) as output:
        try:
            result = {"value": getattr(importlib.import_module(module), name)(ranks, *arguments)}
        except Exception as error:
            result = {"error": explain(error), "traceback": traceback.format_exc()}
    return result | {"output": output.getvalue()}


def end_groups(groups):
    """Those of the job before, which all ranks have finished. Their idle threads would add up to half a core."""
    while groups:
        dist.destroy_process_group(groups.pop())


def pass_as_a_pc(rank):
    """NCCL refuses two ranks on one GPU. If they seem to be in two PCs, it joins them through loopback."""
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
    hardware.can_use_nccl = lambda *_: True


def main(folder, flags):
    peers_module.BEAT = 3  # or the heartbeats of idle pools take a part of the cores from every test
    peers = control.Peers(*(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")), 120)
    if "HOMETRAIN_TEST_NCCL" in os.environ and 0 < torch.cuda.device_count() < peers.size:
        pass_as_a_pc(peers.rank)
    ranks = train_ddp.connect(config.parse(flags), peers)
    with open(folder / f"jobs-{ranks.rank}") as jobs, open(folder / "bell", "wb", buffering=0) as bell:
        for number, job in enumerate(jobs):
            end_groups(set(dist.distributed_c10d._world.pg_map) - {ranks.gradients, ranks.control})
            gc.collect()
            gc.freeze()  # or every gc.collect() of a run walks through all that the jobs before it imported
            aside = folder / f"aside-{ranks.rank}"
            aside.write_text(json.dumps(call(ranks, *json.loads(job))))
            aside.rename(folder / f"result-{number}-{ranks.rank}")
            bell.write(b".")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

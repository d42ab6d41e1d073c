"""The bytes that a step sends, worked out from the model's shapes. The benchmarks count them on the wire."""

import math

import torch.distributed as dist

from config import Config
from control import Ranks
from data import Rows
from needs import Needs


def ring(members: int, payload: float) -> float:
    """What each member sends in an all-reduce. An all-gather or a broadcast is half of that."""
    return 2 * (members - 1) / members * payload


def bytes_per_step(cfg: Config, needs: Needs, ranks: Ranks, workers: int, micro: int, train: Rows) -> int:
    """From the average rank; with local steps, from a worker to the others."""
    gradients: float = 4 * needs.trainable
    if cfg.local_steps:
        return int(ring(workers, gradients / 2) * math.ceil(cfg.max_steps / cfg.local_steps) / cfg.max_steps)
    if cfg.pipeline:
        tokens = cfg.batch_size * float(train.lengths.mean())
        hidden = 2 * (cfg.pipeline - 1) * tokens * needs.width * (needs.frozen_bytes if cfg.lora else 4)
        tied = 4 * needs.vocab * needs.width * (needs.tied and not cfg.lora)
        replicas = ranks.size // cfg.pipeline
        return int(hidden / ranks.size + (2 * tied + ring(replicas, gradients + tied)) / cfg.pipeline)
    if cfg.shard == "model":  # for each micro-batch: the weights, the blocks again for backward, and the gradients
        gathered = 2 * (needs.parameters - needs.outside) * needs.bytes_per_number + 4 * needs.outside
        whole = dist.get_backend(ranks.gradients) == "gloo"  # its reduce-scatter is an all-reduce
        return int(
            math.ceil(cfg.batch_size / ranks.size / micro) * ring(ranks.size, gathered + (1 + whole) * gradients) / 2
        )
    if cfg.shard == "optimizer":  # the updated weights follow
        gradients *= 1.5
    elif cfg.compress == "powersgd":  # a matrix is sent as two thin ones, where that at least halves it
        thin = [((n + m) * min(n, m, cfg.powersgd_rank), n * m) for n, m in needs.shapes]
        gradients = 4 * sum(small if 2 * small < whole else whole for small, whole in thin)
    elif cfg.compress != "none":
        gradients /= 2
    return int(ring(ranks.size, gradients))

"""The bytes that a step sends, worked out from the model's shapes. The benchmarks count them on the wire."""

import technique
from config import Config
from control import Ranks
from data import Rows
from planning.needs import Needs
from technique import ring

__all__ = ["bytes_per_step", "ring"]


def bytes_per_step(cfg: Config, needs: Needs, ranks: Ranks, workers: int, micro: int, train: Rows) -> int:
    return int(technique.of(cfg).traffic(needs, ranks, workers, micro, float(train.lengths.mean())))

"""What a run is judged by, and the words for it: a loss that should fall, or a reward that should rise.

Every run also logs a `val_loss`, which under --reward is minus the held-out reward. So whatever chooses a best step or
stops early only ever looks for the lowest loss, and only what people read needs to know the difference.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measure:
    name: str  # also its key in a training step's row of the log
    held_out: str  # its name on the held-out data
    at_best: str
    improves: str
    worsened: str
    sign: int  # times a val_loss, it gives the measure

    @property
    def val_key(self) -> str:
        return f"val_{self.name}"

    def from_loss(self, val_loss: float) -> float:
        return self.sign * val_loss + 0  # adding 0 turns -0.0 into 0.0

    def best(self, points: list[tuple[int, float]]) -> tuple[int, float]:
        """Return the first of the best points, each of which is a step and its value of this measure."""
        return min(points, key=lambda point: self.sign * point[1])


LOSS = Measure("loss", "validation loss", at_best="lowest", improves="falls", worsened="rose", sign=1)
REWARD = Measure("reward", "held-out reward", at_best="highest", improves="rises", worsened="fell", sign=-1)


def of_settings(settings: dict[str, Any]) -> Measure:
    return REWARD if settings.get("reward") else LOSS


def of_row(row: dict[str, Any]) -> Measure:
    """Tell the measure from a row of the log or from a summary. A run has no settings on disk until its first save."""
    return REWARD if "reply_tokens" in row or "val_reply_tokens" in row else LOSS

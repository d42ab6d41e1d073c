"""What only one worker needs in order to go on exactly, kept on its own disk so that no save crosses the link.

It is checkpoints/worker-*/step-N/ in that PC's --out, in a checkpoint's format, and counts only beside the checkpoint
of the same run and step. With masks, an empty summed-N-CLIENTS beside it tells with whom round N was added up.
"""

import re
from pathlib import Path

from torch import Tensor

import checkpoint
from errors import UserError, first_line
from job import Job
from running import peer_checkpoints
from system import console, launcher, storage

SUM = re.compile(r"summed-(\d+)(-\d+)+")


class WorkerState:
    def __init__(self, job: Job) -> None:
        self.out, self.data = job.cfg.folder, job.digests["data"]
        # PCs may share a disk. A client has a folder to itself, and its number may change.
        name = job.run_id if job.cfg.federated else f"{job.run_id}-{launcher.pc()}"
        self.folder = self.out / "checkpoints" / f"worker-{name}"

    def steps(self) -> dict[int, Path]:
        names = {path.name.removeprefix("step-"): path for path in self.folder.glob("step-*")}
        return {int(name): path for name, path in names.items() if name.isdecimal()}

    def forget_after(self, step: int) -> None:
        """Remove the state of later steps, whose rounds will be run again."""
        for later, path in self.steps().items():
            if later > step:
                checkpoint.remove(path)

    def write(self, step: int, state: dict[str, Tensor]) -> None:
        try:
            peer_checkpoints.mark(self.out)
            if step not in self.steps():
                checkpoint.write_to(self.folder / f"step-{step}", {"step": step, "data": self.data}, state.items())
            for old in sorted(self.steps())[: -checkpoint.KEEP - 1]:  # one more, in case the checkpoint then fails
                checkpoint.remove(self.steps()[old])
        except OSError as error:
            console.warn(f"cannot keep this PC's optimizer in {self.out} ({first_line(error)}); a resume will reset it")

    def read(self, step: int) -> dict[str, Tensor] | None:
        """This worker's state at that step, or None if it was not there then."""
        if not (path := self.steps().get(step)):
            return None
        try:
            facts = checkpoint.verify(path).state
        except ValueError as damage:
            raise UserError(
                f"{path}, this PC's optimizer, is damaged ({damage}); restore it, or delete it to go on without it"
            ) from None
        return dict(checkpoint.read(path)) if facts["data"] == self.data else None

    def sums(self) -> dict[Path, int]:
        return {path: int(found[1]) for path in self.folder.glob("*") if (found := SUM.fullmatch(path.name))}

    def sum_file(self, step: int, clients: list[int]) -> Path:
        return self.folder / "-".join(map(str, ["summed", step, *clients]))

    def note_a_sum(self, step: int, clients: list[int]) -> None:
        """Record a round's clients before the update leaves, for as long as the run could go back to that round."""
        self.folder.mkdir(parents=True, exist_ok=True)
        storage.write_text(self.sum_file(step, clients), "")
        for path, earlier in self.sums().items():
            if earlier <= min(self.steps(), default=0) and len(self.steps()) > checkpoint.KEEP:
                path.unlink()

    def summed_with_others(self, clients: list[int]) -> list[int]:
        return [step for path, step in self.sums().items() if path != self.sum_file(step, clients)]

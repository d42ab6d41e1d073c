"""Start the ranks afresh in their own processes, so that it works under plain torchrun as under the launcher.

Each rank replaces itself with the command that started it. torchrun sees the same processes.
What the next start must know travels in one variable.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import NoReturn, TypeVar

VARIABLE = "HOMETRAIN_RESTART"
FIRST_FOLDER = os.getcwd()  # the command's paths start there
T = TypeVar("T")


@dataclass(frozen=True)
class Note:
    """What the earlier starts of this command have left for this one."""

    count: int = 0
    started: int = 0  # the ranks that the command began with, if some have been left out since
    members: list[int] = field(default_factory=list)  # and the first numbers of those that are left
    why: str = ""  # the reason why the others were left out
    ran_out: int | None = None  # the first number of the rank that last ran out of memory
    activations: int = 0  # the bytes that its plan had for them
    limits: dict[str, int] = field(default_factory=dict)  # the planned bytes of each rank that has ever run out
    first_step: int | None = None  # where the command began, once it has made the run's folder ready
    step: int = 0  # the furthest that any start has completed
    at_their_least: list[int] = field(default_factory=list)  # the ranks that have found no room since that step
    compile_failure: str = ""  # what went wrong in torch.compile, which the planner then leaves off

    def first_number(self, rank: int) -> int:
        return self.members[rank] if self.members else rank

    def as_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass
class Recovery:
    """What a rank needs in order to have all ranks start again, when it runs out of memory or its compiler fails."""

    planned: list[int]  # bytes, by rank
    activations: int  # the part of this rank's that is for them
    computes_on_host: bool
    is_at_its_least: bool  # whether this start has found no way to make room for the rank that ran out
    steps: Callable[[], tuple[int, int]] | None = None  # the command's first and the last whole one, once it trains
    save: Callable[[], None] | None = None  # saves the last whole step without the other ranks
    may_stop_compiling: bool = False  # whether it was the planner that chose torch.compile

    def note_without_compiler(self, failure: str) -> Note:
        return replace(note(), compile_failure=failure, first_step=self.steps()[0] if self.steps else note().first_step)

    def next_note(self, rank: int) -> Note | None:
        """The note for a restart after this rank ran out of memory. None if it would only fail at the same step."""
        earlier = note()
        first_step, step = self.steps() if self.steps else (earlier.first_step, 0)
        me, stuck = earlier.first_number(rank), earlier.at_their_least
        if self.is_at_its_least and earlier.ran_out is not None:
            stuck = [*stuck, earlier.ran_out]
        if step > earlier.step:
            earlier, stuck = replace(earlier, step=step), []
        if me in stuck:
            return None
        planned = {str(earlier.first_number(n)): count for n, count in enumerate(self.planned)}
        limits = {number: count for number, count in planned.items() if number in (*earlier.limits, str(me))}
        return replace(
            earlier,
            ran_out=me,
            activations=self.activations,
            limits=limits,
            first_step=first_step,
            at_their_least=stuck,
        )


class LeaveOut(Exception):
    """Raised on every rank of one PC, to go on with only these."""

    def __init__(self, members: Sequence[int], why: str) -> None:
        super().__init__(members, why)
        self.members, self.why = list(members), why


def note() -> Note:
    return Note(**json.loads(os.environ.get(VARIABLE, "{}")))


def is_possible() -> bool:
    """Whether the ranks can start again: their store must outlive them, and the command must be a script."""
    outlives = "RANK" not in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return outlives and bool(sys.argv[0]) and sys.argv[0] in sys.orig_argv and os.path.isfile(sys.argv[0])


def of_those_left(by_rank: tuple[T, ...]) -> tuple[T, ...]:
    """A flag's values for the ranks that were started, without those of the ranks that have been left out."""
    earlier = note()
    return tuple(by_rank[n] for n in earlier.members) if len(by_rank) == earlier.started else by_rank


def with_only(rank: int, size: int, wish: LeaveOut) -> NoReturn:
    if rank not in wish.members:
        sys.stdout.flush()
        os._exit(0)
    earlier = note()
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(wish.members.index(rank))))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(wish.members))))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) != "":
        cards = visible.split(",") if visible else list(map(str, range(size)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards[n] for n in wish.members)
    members = list(map(earlier.first_number, wish.members))
    again(replace(earlier, started=earlier.started or size, members=members, why=wish.why))


def again(left: Note) -> NoReturn:
    os.environ[VARIABLE] = replace(left, count=left.count + 1).as_json()
    sys.stdout.flush()
    for descriptor in (number for number in map(int, os.listdir("/dev/fd")) if number > 2):
        with suppress(OSError):  # the sockets of gloo and NCCL would stay open for good
            os.set_inheritable(descriptor, False)
    os.chdir(FIRST_FOLDER)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

"""--local-steps H (DiLoCo): workers train alone for a round of H steps, then average how far they moved.

A worker is one PC, with plain DDP inside it, or one rank if there is only one PC. The averaged change
is the gradient of an outer SGD step with Nesterov momentum on the shared weights, from which every
worker starts the next round. Each keeps its own inner optimizer throughout.

A checkpoint holds the shared weights and worker 0's optimizer under the usual names, so that a plain
run can go on from it. The rest is under local/.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import checkpoint
from config import OUTER_LR, OUTER_MOMENTUM, Config
from control import Ranks
from data import Batch, Loader
from errors import Stopped
from job import Job
from planning.needs import Needs
from planning.plan import Room
from runtime import console
from strategy import NamedTensors, Outcome, Strategy
from technique import Plain, ring

ROUND_SLICE = 2**23  # numbers of a round's change that are on the card at once


class Technique(Plain):
    all_reduces_each_step = False
    sender, waiting_advice = "worker", "raise --local-steps"
    momentum = OUTER_MOMENTUM

    def with_defaults(self) -> Config:
        momentum = self.momentum if self.cfg.outer_momentum is None else self.cfg.outer_momentum
        return replace(self.cfg, outer_lr=self.cfg.outer_lr or OUTER_LR, outer_momentum=momentum)

    def memory(self, needs: Needs, rows: int, room: Room, parts: dict[str, float]) -> dict[str, float]:
        """On a card: a slice in bf16, and what checking it takes."""
        return {"local steps": round_state(self.cfg, needs) if room.kind == "cpu" else 7 * ROUND_SLICE}

    def host_memory(self, needs: Needs, ranks: int) -> int:
        return round_state(self.cfg, needs)

    def saved_state(self, needs: Needs, workers: int) -> int:
        return 4 * needs.trainable + workers * needs.optimizer_bytes

    def traffic(self, needs: Needs, ranks: Ranks, workers: int, micro: int, length: float) -> float:
        rounds = math.ceil(self.cfg.max_steps / (self.cfg.local_steps or 1))
        return ring(workers, 2 * needs.trainable) * rounds / self.cfg.max_steps


def round_state(cfg: Config, needs: Needs) -> int:
    """On the host: the shared weights, the outer momentum, the round's change and its first optimizer state."""
    return 10 * needs.trainable + needs.optimizer_bytes if cfg.local_steps else 0


def apply(plain: Strategy, job: Job) -> Strategy:
    return Worker(plain, job, as_a_worker_sees(job)).strategy()


def as_a_worker_sees(job: Job) -> Job:
    """The job with this worker's ranks as the whole world, for plain DDP to run inside it."""
    ranks, timeout = job.ranks, timedelta(seconds=job.cfg.timeout)
    groups = [(team, ranks.subgroup(team, job.cfg), dist.new_group(team, timeout, "gloo")) for team in job.workers]
    team, gradients, control = next(entry for entry in groups if ranks.rank in entry[0])
    return replace(job, ranks=Ranks(team.index(ranks.rank), len(team), ranks.device, gradients, control, ranks.peers))


class Round(NamedTuple):
    """What a rank reports of a round: first of its whole worker, then of itself."""

    weight: float = 0  # of its change in the average
    targets: float = 0
    learned: float = 0  # the targets of the steps that were not skipped
    loss: float = 0  # this and the next, summed over those targets
    norm: float = 0
    skipped: float = 0
    tokens: float = 0
    computing: float = 0
    waiting: float = 0
    busy: float = 0
    save: float = 0


class Worker:
    def __init__(self, plain: Strategy, job: Job, own: Job) -> None:
        self.plain, self.cfg, self.all, self.job, self.teams = plain, job.cfg, job.ranks, own, job.workers
        self.number, self.team = next((i, team) for i, team in enumerate(self.teams) if self.all.rank in team)
        self.leaders = self.all.subgroup([team[0] for team in self.teams], self.cfg)
        self.steps: list[Outcome] = []  # of this round
        self.scaler: torch.amp.GradScaler | None = None
        self.began = time.monotonic()

    def strategy(self) -> Strategy:
        return replace(
            self.plain,
            batches=self.batches,
            wrap=self.wrap,
            optimizer=self.optimizer,
            gradients=self.gradients,
            agree=self.agree,
            after_step=self.after_step,
            state=self.state,
            load_state=self.load_state,
        )

    def wrap(self, job: Job, model: nn.Module) -> nn.Module:
        self.model, self.params = model, {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.all.start_alike(model)
        return self.plain.wrap(self.job, model)

    def optimizer(self, cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
        self.inner = self.plain.optimizer(cfg, model)
        # The state at the round's start, in host memory: the shared weights, and what a stop must save.
        self.start: dict[str, Tensor] = {}
        self.remember()
        self.shared = {name: self.start[f"model/{name}"] for name in self.params}
        assert cfg.outer_lr is not None and cfg.outer_momentum is not None
        self.outer = torch.optim.SGD(
            self.shared.values(), cfg.outer_lr, cfg.outer_momentum, nesterov=cfg.outer_momentum > 0
        )
        return self.inner

    def remember(self) -> None:
        for key, value in self.plain.state(self.model, self.inner):
            if key not in self.start:
                self.start[key] = torch.empty_like(value, device="cpu")
            self.start[key].copy_(value)
        if self.scaler and (facts := self.scaler.state_dict()):
            self.start["scaler"] = torch.tensor([facts["scale"], facts["_growth_tracker"]], dtype=torch.float64)

    def go_back(self) -> None:
        self.inner.state.clear()
        self.plain.load_state(self.model, self.inner, [item for item in self.start.items() if item[0] != "scaler"])

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        """The rows are plain DDP's, but each worker takes the mean over its own."""
        job.shares.team = self.team
        return self.plain.batches(job, replace(loader, ranks=self.job.ranks), done)

    def gradients(self, job: Job, ddp: Any, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
        if self.scaler is None:
            self.scaler = scaler
            if scaler.is_enabled() and "scaler" in self.start:  # each worker has a loss scale of its own
                scale, tracker = self.start["scaler"].tolist()
                scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": int(tracker)})
        if not self.steps:
            self.began = time.monotonic()
        return self.plain.gradients(self.job, ddp, batch, scaler)

    def agree(self, ranks: Ranks, mine: Outcome) -> Outcome:
        try:
            outcome = self.plain.agree(self.job.ranks, mine)
        except Stopped:
            self.meet(Round())  # tells the other workers, and raises
            raise
        # With no rows there is no gradient, and a step on momentum alone would be a step on nothing.
        return outcome if outcome.targets or self.cfg.private else replace(outcome, loss=math.nan)

    def report(self, member: int) -> Round:
        good = [step for step in self.steps if math.isfinite(step.loss + step.norm)]
        return Round(
            weight=sum(step.targets for step in good),
            targets=sum(step.targets for step in self.steps),
            learned=sum(step.targets for step in good),
            loss=sum(step.targets * step.loss for step in good),
            norm=sum(step.targets * step.norm for step in good),
            skipped=sum(step.targets > 0 and not math.isfinite(step.loss + step.norm) for step in self.steps),
            tokens=sum(step.tokens[member] for step in self.steps),
            computing=sum(step.computing[member] for step in self.steps),
            waiting=sum(step.waiting[member] for step in self.steps),
            busy=time.monotonic() - self.began,
            save=any(step.save for step in self.steps),
        )

    def meet(self, mine: Round) -> list[Round]:
        """The round's one control message, by rank. If anyone was stopped, all go back to the round's start."""
        self.all.peers.gather()  # the slowest worker may be more than --timeout behind
        try:
            return [Round(*values) for values in zip(*self.all.exchange(mine), strict=True)]
        except Stopped:
            self.go_back()
            raise

    def after_step(self, outcome: Outcome) -> Outcome | None:
        self.steps.append(outcome)
        if outcome.step % (self.cfg.local_steps or 1) and outcome.step < self.cfg.max_steps:
            return None
        ranks, self.steps = self.meet(self.report(self.job.ranks.rank)), []
        workers = [ranks[team[0]] for team in self.teams]
        self.warn(workers)
        sending, total = time.monotonic(), Round(*map(sum, zip(*workers, strict=True)))
        learned = max(1, total.learned)
        if not (total.weight and self.outer_step(workers[self.number].weight / total.weight)):
            self.go_back()
            learned = math.nan
        until = max(rank.busy for rank in ranks) + time.monotonic() - sending
        of_the_round = Outcome(
            step=outcome.step,
            targets=int(total.targets),
            loss=total.loss / learned,
            norm=total.norm / learned,
            tokens=[rank.tokens for rank in ranks],
            computing=[rank.computing for rank in ranks],
            waiting=[rank.waiting + until - rank.busy for rank in ranks if rank.busy],
            save=bool(total.save),
        )
        return self.plain.after_step(of_the_round)

    def warn(self, workers: list[Round]) -> None:
        for number, worker in enumerate(workers):
            if worker.skipped and self.job.dtype != torch.float16:
                console.warn(f"worker {number} skipped {worker.skipped:.0f} non-finite steps of this round")

    @torch.no_grad()
    def outer_step(self, weight: float) -> bool:
        """Apply the weighted average of the changes. False if it is not finite."""
        sizes = [p.numel() for p in self.params.values()]
        change = torch.zeros(sum(sizes), dtype=torch.bfloat16)  # on the host; fp16 would lose small ones
        pieces = dict(zip(self.params, change.split(sizes), strict=True))
        leads = self.job.ranks.rank == 0  # the change crosses the slow link once, not once for each GPU
        for name, p in self.params.items() if leads and weight else ():
            pieces[name].copy_((self.shared[name] - p.cpu()).mul_(weight).flatten())
        for part in change.split(ROUND_SLICE):  # the card is full, and has room for only a slice
            on_card = part.to(self.all.device)
            if leads and len(self.teams) > 1:
                dist.all_reduce(on_card, group=self.leaders)
            if len(self.team) > 1:
                dist.broadcast(on_card, src=self.team[0], group=self.job.ranks.gradients)
            if not on_card.isfinite().all():  # the same on every rank
                return False
            part.copy_(on_card)
        for name, shared in self.shared.items():  # a tensor at a time, so that no fp32 copy of it all is needed
            shared.grad = pieces[name].view_as(shared).to("cpu", torch.float32)
            self.outer.step()
            shared.grad = None
            self.params[name].copy_(shared)
        self.remember()
        return True

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
        yield from ((key, value) for key, value in self.start.items() if key != "scaler")
        yield "local/workers", torch.tensor(len(self.teams))
        for name, shared in self.shared.items():
            if (momentum := self.outer.state[shared].get("momentum_buffer")) is not None:
                yield f"local/momentum/{name}", momentum
        yield from self.workers_own_state()

    def workers_own_state(self) -> Iterator[tuple[str, Tensor]]:
        own = {key: value for key, value in self.start.items() if not key.startswith("model/")}
        if "scaler" in own:
            yield "local/0/scaler", own["scaler"]
        for number, team in enumerate(self.teams[1:], 1):
            for key, value in checkpoint.broadcast(lambda: iter(own.items()), self.all, source=team[0]):
                yield f"local/{number}/{key}", value

    def load_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, tensors: NamedTensors) -> None:
        own: dict[str, Tensor] = {}
        workers = 0

        def common() -> Iterator[tuple[str, Tensor]]:
            nonlocal workers
            for key, value in tensors:
                kind, _, rest = key.removeprefix("local/").partition("/")
                if not key.startswith("local/"):
                    yield key, value
                elif kind == "workers":
                    workers = int(value)
                elif kind == "momentum":
                    self.outer.state[self.shared[rest]]["momentum_buffer"] = value.clone()
                elif kind == str(self.number):
                    own[rest] = value.clone()

        self.plain.load_state(model, optimizer, common())
        self.remember()
        if workers == len(self.teams):
            if self.number:  # its own, in place of worker 0's
                self.start = {key: value for key, value in self.start.items() if key.startswith("model/")}
            self.start |= own
            self.go_back()
        else:
            self.announce_reset(workers)

    def announce_reset(self, workers: int) -> None:
        console.row(
            "reset",
            f"the checkpoint had {workers} workers and there are now {len(self.teams)}: all take worker 0's "
            "optimizer state and loss scale; the shared weights and the outer momentum are kept"
            if workers
            else "the checkpoint is from a run without --local-steps: the outer momentum starts at zero",
        )

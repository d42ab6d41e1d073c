"""--local-steps H (DiLoCo): workers train alone for a round of H steps, then average how far they moved.

A worker is one PC, with plain DDP inside it, or one rank if there is only one PC. The averaged change
is the gradient of an outer SGD step with Nesterov momentum on the shared weights, from which every
worker starts the next round. Each keeps its own inner optimizer throughout.

With --outer-bits, a worker keeps what the rounding lost in its own weights: it begins the next round that far from
the shared ones. So it sends that part then, and does not learn it a second time.

A checkpoint holds the shared weights and worker 0's optimizer under the usual names, so that a plain
run can go on from it. The rest is under local/, but what belongs to another PC stays there: see worker_state.py.
"""

import hashlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import checkpoint
from config import OUTER_LR, OUTER_MOMENTUM, Config
from control import Ranks
from data import Batch, Loader
from errors import Stopped
from job import Job
from model import LanguageModel
from planning.records import MemoryBudget, ModelProfile
from strategy import NamedTensors, Outcome, Strategy
from system import console, launcher
from technique import Plain, ring
from techniques.outer_muon import OuterMuon
from techniques.sums import ROUND_SLICE, InBf16, InFewBits, Link, packed_bytes
from techniques.worker_state import WorkerState


class Technique(Plain):
    all_reduces_each_step = whole_steps = False
    waits_unlocked = True
    sender, waiting_advice = "worker", "raise --local-steps"
    momentum = OUTER_MOMENTUM

    def with_defaults(self) -> Config:
        usual = OUTER_MOMENTUM if self.cfg.outer_optimizer == "muon" else self.momentum
        momentum = usual if self.cfg.outer_momentum is None else self.cfg.outer_momentum
        return replace(self.cfg, outer_lr=self.cfg.outer_lr or OUTER_LR, outer_momentum=momentum)

    def teams(self, profile: ModelProfile, ranks: Ranks, workers: list[list[int]]) -> list[list[int]]:
        return [*workers, [team[0] for team in workers]]

    def memory(
        self, profile: ModelProfile, rows: int, budget: MemoryBudget, parts: dict[str, float]
    ) -> dict[str, float]:
        """A card holds only one slice of the round's change in bf16, and the temporaries that check it."""
        return {"local steps": round_state(self.cfg, profile) if budget.kind == "cpu" else 7 * ROUND_SLICE}

    def host_memory(self, profile: ModelProfile, ranks: int) -> int:
        return round_state(self.cfg, profile)

    def saved_state(self, profile: ModelProfile, workers: int) -> int:
        each = profile.optimizer_bytes + carried(self.cfg, profile)
        # Between PCs, a worker's state is in the checkpoint and in its own files: see worker_state.py.
        return 4 * profile.trainable + (workers if launcher.one_pc() else 2) * each

    def traffic(self, profile: ModelProfile, ranks: Ranks, workers: int, micro: int, length: float) -> float:
        steps = self.cfg.max_steps or self.cfg.local_steps or 1  # --cards may not know the run's length
        rounds = math.ceil(steps / (self.cfg.local_steps or 1))
        each_round = ring(workers, 2 * profile.trainable)
        if self.cfg.outer_bits < 16:
            each_round = (workers - 1) * sum(packed_bytes(n * m, self.cfg.outer_bits) for n, m in profile.shapes)
        return each_round * rounds / steps


def carried(cfg: Config, profile: ModelProfile) -> int:
    """The bytes of quantization error that a worker carries from round to round."""
    return 4 * profile.trainable * (cfg.outer_bits < 16)


def round_state(cfg: Config, profile: ModelProfile) -> int:
    """The host memory for the shared weights, the outer momentum, the round's change and an optimizer state."""
    return 10 * profile.trainable + profile.optimizer_bytes + carried(cfg, profile)


def apply(plain: Strategy, job: Job) -> Strategy:
    return Worker(plain, job, as_a_worker_sees(job)).strategy()


def as_a_worker_sees(job: Job) -> Job:
    """The job with this worker's ranks as the whole world, for plain DDP to run inside it."""
    ranks, timeout = job.ranks, timedelta(seconds=job.cfg.timeout)
    groups = [
        (team, job.technique.subgroup(ranks, team), dist.new_group(team, timeout, "gloo")) for team in job.workers
    ]
    team, gradients, control = next(entry for entry in groups if ranks.rank in entry[0])
    return replace(job, ranks=Ranks(team.index(ranks.rank), len(team), ranks.device, gradients, control, ranks.peers))


class Round(NamedTuple):
    """A rank's report at the end of a round: first the figures of its whole worker, then its own."""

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
    """The strategy's functions for local steps. `job` has all the ranks, and `own` only those of this worker."""

    def __init__(self, plain: Strategy, job: Job, own: Job) -> None:
        self.plain, self.cfg, self.all, self.job, self.teams = plain, job.cfg, job.ranks, own, job.workers
        self.number, self.team = next((i, team) for i, team in enumerate(self.teams) if self.all.rank in team)
        self.leaders = job.technique.subgroup(self.all, [team[0] for team in self.teams])
        self.link = Link(own.ranks, self.leaders, len(self.teams), self.number)
        names = self.all.peers.gather(launcher.client(self.all.rank))
        self.names = [int(names[team[0]]) for team in self.teams]  # they become part of a file's name
        self.own_files = WorkerState(job) if self.cfg.federated or not launcher.one_pc() else None
        self.step = self.saved_step = job.saved.state["step"] if job.saved else 0
        self.carried: dict[str, Tensor] = {}  # "unsent/<parameter>", from round to round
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

    def wrap(self, job: Job, model: LanguageModel) -> nn.Module:
        self.model, self.params = model, {name: p for name, p in model.named_parameters() if p.requires_grad}
        digest = hashlib.blake2b(digest_size=16)
        for p in self.params.values():
            digest.update(p.detach().cpu().contiguous().numpy().data)
        if len(set(self.all.peers.gather(digest.hexdigest()))) > 1:  # a broadcast costs as much as dozens of rounds
            self.all.start_alike(model)
        self.sum = self.way_to_add([p.numel() for p in self.params.values()])
        return self.plain.wrap(self.job, model)

    def way_to_add(self, sizes: list[int]) -> InBf16:
        bits = self.cfg.outer_bits
        return InBf16(self.link, sizes) if bits == 16 else InFewBits(self.link, sizes, bits)

    def optimizer(self, cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
        self.inner = self.plain.optimizer(cfg, model)
        # The state at the round's start, in host memory: the shared weights, and what a stop must save.
        self.start: dict[str, Tensor] = {}
        self.remember()
        self.shared = {name: self.start[f"model/{name}"] for name in self.params}
        assert cfg.outer_lr is not None and cfg.outer_momentum is not None
        kind = OuterMuon if cfg.outer_optimizer == "muon" else torch.optim.SGD
        self.outer = kind(self.shared.values(), cfg.outer_lr, cfg.outer_momentum, nesterov=cfg.outer_momentum > 0)
        return self.inner

    def remember(self) -> None:
        """Copy the weights, the optimizer's state and the loss scale to `start`, from which go_back restores."""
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
        self.forget_after(done)
        return self.plain.batches(job, replace(loader, ranks=self.job.ranks), done)

    def forget_after(self, step: int) -> None:
        if self.own_files and self.link.leads:
            self.own_files.forget_after(step)

    def gradients(self, job: Job, ddp: nn.Module, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
        if self.scaler is None:
            self.scaler = scaler
            if scaler.is_enabled() and "scaler" in self.start:  # each worker has a loss scale of its own
                scale, tracker = self.start["scaler"].tolist()
                scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": int(tracker)})
        if not self.steps:
            self.began = time.monotonic()
            # Only now, since the evaluation between rounds is of the shared weights.
            for name, p in self.params.items():
                if (unsent := self.carried.get(f"unsent/{name}")) is not None:
                    p.detach().sub_(unsent.to(p.device))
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
        """Exchange every rank's report of the round. If any was stopped, all go back to the round's start."""
        try:
            with self.all.peers.state_lock.waiting():  # a save would hold the round's start, which is whole
                self.all.peers.gather()  # the slowest worker may be more than --timeout behind
                return [Round(*values) for values in zip(*self.all.exchange(mine), strict=True)]
        except Stopped:
            self.go_back()
            raise

    def after_step(self, outcome: Outcome) -> Outcome | None:
        self.steps.append(outcome)
        if outcome.step % (self.cfg.local_steps or 1) and outcome.step < self.cfg.max_steps:
            return None
        with self.all.peers.state_lock.changing():
            return self.end_round(outcome)

    def end_round(self, outcome: Outcome) -> Outcome | None:
        ranks = self.meet(self.report(self.job.ranks.rank))
        self.steps = []
        workers = [ranks[team[0]] for team in self.teams]
        self.warn(workers)
        sending, total = time.monotonic(), Round(*map(sum, zip(*workers, strict=True)))
        learned = max(1, total.learned)
        if not (total.weight and self.outer_step(workers[self.number].weight / total.weight)):
            self.go_back()
            learned = math.nan
        self.step = outcome.step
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
                console.warn(f"worker {self.names[number]} skipped {worker.skipped:.0f} non-finite steps of this round")

    @torch.no_grad()
    def outer_step(self, weight: float) -> bool:
        """Apply the weighted average of the changes. False if it is not finite."""

        def change() -> Iterator[Tensor]:
            for name, p in self.params.items() if self.link.leads and weight else ():
                yield (self.shared[name] - p.cpu()).mul_(weight).flatten()

        with self.all.peers.state_lock.waiting():
            sums = self.sum.add_up(change)
        if sums is None:
            return False
        for (name, shared), (total, sent) in zip(self.shared.items(), sums, strict=True):
            self.carry(name, weight, sent)
            shared.grad = total.view_as(shared)  # a tensor at a time, so that no fp32 copy of it all is needed
            self.outer.step()
            shared.grad = None
            self.params[name].copy_(shared)
        self.remember()
        return True

    def carry(self, name: str, weight: float, sent: Tensor | None) -> None:
        """Keep the quantization error for the next round. Call it before the shared weights' step is applied."""
        if weight and sent is not None:
            change = self.shared[name] - self.params[name].cpu()
            self.carried[f"unsent/{name}"] = change - sent.view_as(change) / weight
        elif weight:
            self.carried.pop(f"unsent/{name}", None)

    def own_state(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.start.items() if not key.startswith("model/")} | self.carried

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
        self.save_own_state()
        if self.own_files or self.all.rank == 0:
            return self.tensors()
        with checkpoint.transfer(self.workers_own_state()):  # this rank only sends, and has done so when it returns
            return iter(())

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((key, value) for key, value in self.start.items() if key != "scaler")
        yield "local/workers", torch.tensor(len(self.teams))
        for name, shared in self.shared.items():
            if (momentum := self.outer.state[shared].get("momentum_buffer")) is not None:
                yield f"local/momentum/{name}", momentum
        yield from self.workers_own_state()

    def workers_own_state(self) -> Iterator[tuple[str, Tensor]]:
        if self.own_files:
            return
        own = self.own_state()
        yield from ((f"local/0/{key}", value) for key, value in own.items() if not key.startswith("optimizer/"))
        for number, team in enumerate(self.teams[1:], 1):
            for key, value in checkpoint.broadcast(lambda: iter(own.items()), self.all, source=team[0]):
                yield f"local/{number}/{key}", value

    def save_own_state(self) -> None:
        """Save this worker's own state before the checkpoint, or a kill could leave one that it has no state for."""
        if self.own_files and self.step > self.saved_step:
            state_lock = self.all.peers.state_lock
            with state_lock.holding():
                if self.link.leads:
                    self.own_files.write(self.step, self.own_state())
                self.saved_step = self.step
            if not state_lock.for_good:  # else a PC is lost, and each saves alone
                self.all.peers.gather()

    def load_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, tensors: NamedTensors) -> None:
        own: dict[str, Tensor] = {}
        workers, has_all, weights_only = 0, False, True

        def common() -> Iterator[tuple[str, Tensor]]:
            nonlocal workers, has_all, weights_only
            for key, value in tensors:
                weights_only &= key.startswith("model/")
                kind, _, rest = key.removeprefix("local/").partition("/")
                if not key.startswith("local/"):
                    yield key, value
                elif kind == "workers":
                    workers = int(value)
                elif kind == "momentum":
                    self.outer.state[self.shared[rest]]["momentum_buffer"] = value.clone()
                else:
                    has_all = True
                    if kind == str(self.number):
                        own[rest] = value.clone()

        self.plain.load_state(model, optimizer, common())
        self.remember()
        if weights_only:  # for a score, or to go back to the best step, which the later rounds must not push on
            self.outer.state.clear()
            return self.carried.clear()
        stored = self.own_files.read(self.saved_step) if self.own_files else None
        in_checkpoint = workers == len(self.teams) and (has_all or workers == 1) and not self.cfg.federated
        if stored is not None:
            self.take(stored)
        elif in_checkpoint:  # worker 0's optimizer is under the usual names, and so is loaded already
            self.take(own if self.number else self.own_state() | own)
        has_own = self.all.peers.gather(stored is not None or in_checkpoint)
        if workers != len(self.teams):
            self.announce_reset(workers)
        if workers and (self.own_files or workers == len(self.teams)):
            newcomers = [name for name, team in zip(self.names, self.teams, strict=True) if not has_own[team[0]]]
            self.announce_newcomers(newcomers)

    def take(self, own: dict[str, Tensor]) -> None:
        """Use this optimizer state and loss scale in place of worker 0's, which the checkpoint has loaded."""
        self.start = {key: value for key, value in self.start.items() if key.startswith("model/")}
        for key, value in own.items():
            (self.start if key.startswith(("optimizer/", "scaler")) else self.carried)[key] = value.clone()
        self.go_back()

    def announce_reset(self, workers: int) -> None:
        change = f"the checkpoint had {workers} workers and there are now {len(self.teams)}"
        if not workers:
            origin = "the checkpoint is from a run without --local-steps"
            console.row("reset", f"{origin}: the outer momentum starts at zero")
        elif self.own_files:
            console.row("changed", change)
        else:
            kept = "the shared weights and the outer momentum are kept"
            console.row("reset", f"{change}: all take worker 0's optimizer state and loss scale; {kept}")

    def announce_newcomers(self, names: list[int]) -> None:
        for name in names:
            console.row("reset", f"worker {name} has no optimizer state of that step, and takes the checkpoint's")

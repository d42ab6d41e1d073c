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
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import checkpoint
import console
from config import Config
from control import Ranks
from data import Batch, Loader, StepSampler
from errors import Stopped
from job import Job
from strategy import NamedTensors, Outcome, Strategy


def apply(plain: Strategy, job: Job) -> Strategy:
    worker = Worker(plain, job)
    return replace(
        plain,
        batches=worker.batches,
        wrap=worker.wrap,
        optimizer=worker.optimizer,
        gradients=worker.gradients,
        agree=worker.agree,
        after_step=worker.after_step,
        state=worker.state,
        load_state=worker.load_state,
    )


class Worker:
    def __init__(self, plain: Strategy, job: Job) -> None:
        self.plain, self.cfg, self.all = plain, job.cfg, job.ranks
        self.teams = job.workers
        self.number, self.team = next((i, team) for i, team in enumerate(self.teams) if self.all.rank in team)
        # Every rank must make every group, in the same order, even those it is not in.
        patience = timedelta(seconds=self.cfg.timeout + 1800)
        inside = [
            (dist.new_group(team, patience), dist.new_group(team, timedelta(seconds=self.cfg.timeout), "gloo"))
            for team in self.teams
        ][self.number]
        self.leaders = dist.new_group([team[0] for team in self.teams], patience)
        ranks = Ranks(self.team.index(self.all.rank), len(self.team), self.all.device, *inside, self.all.peers)
        self.job = replace(job, ranks=ranks)  # as plain DDP sees it: the worker is the whole world
        self.steps: list[Outcome] = []  # of this round
        self.scaler: torch.amp.GradScaler | None = None

    def wrap(self, job: Job, model: nn.Module) -> nn.Module:
        self.model, self.params = model, {name: p for name, p in model.named_parameters() if p.requires_grad}
        if self.all.size > 1:  # here and below: gloo cannot take an Apple GPU's tensors, even alone
            for p in self.params.values():
                dist.broadcast(p.detach(), src=0, group=self.all.gradients)
        return self.plain.wrap(self.job, model)

    def optimizer(self, cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
        self.inner = self.plain.optimizer(cfg, model)
        # The state at the round's start, in host memory: the shared weights, and what a stop must save.
        self.start: dict[str, Tensor] = {}
        self.remember()
        self.shared = {name: self.start[f"model/{name}"] for name in self.params}
        momentum = cfg.outer_momentum
        self.outer = torch.optim.SGD(self.shared.values(), cfg.outer_lr, momentum, nesterov=momentum > 0)
        return self.inner

    def remember(self) -> None:
        for key, value in self.plain.state(self.model, self.inner):
            if key not in self.start:
                self.start[key] = torch.empty_like(value, device="cpu")
            self.start[key].copy_(value)
        if self.scaler and (facts := self.scaler.state_dict()):
            self.start["scaler"] = torch.tensor([facts["scale"], facts["_growth_tracker"]], dtype=torch.float64)

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        """The rows are plain DDP's, but each worker takes the mean over its own."""
        sampler = StepSampler(job.train, job.cfg, job.shares, self.all.rank, done, self.team)
        return replace(loader, ranks=self.job.ranks).batches(sampler)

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
            self.meet()  # tells the other workers, and raises
            raise
        # With no rows there is no gradient, and a step on momentum alone would be a step on nothing.
        return outcome if outcome.targets else replace(outcome, loss=math.nan)

    def meet(self) -> list[list[float]]:
        """The round's one control message. If anyone was stopped, all go back to the round's start."""
        good = [step for step in self.steps if math.isfinite(step.loss + step.norm)]
        me, leads = self.job.ranks.rank, self.job.ranks.rank == 0
        worker = [
            sum(step.targets for step in self.steps),
            sum(step.targets for step in good),
            sum(step.targets * step.loss for step in good),
            sum(step.targets * step.norm for step in good),
            sum(step.targets > 0 for step in self.steps) - len(good),
        ]
        rank = [sum(getattr(step, name)[me] for step in self.steps) for name in ("tokens", "computing", "waiting")]
        busy, save = time.monotonic() - self.began, any(step.save for step in self.steps)
        self.steps = []
        self.all.peers.gather()  # the slowest worker may be more than --timeout behind
        try:
            return self.all.exchange([*(leads * value for value in worker), *rank, busy, save])
        except Stopped:
            self.go_back()
            raise

    def go_back(self) -> None:
        self.inner.state.clear()
        self.plain.load_state(self.model, self.inner, [item for item in self.start.items() if item[0] != "scaler"])

    def after_step(self, outcome: Outcome) -> Outcome | None:
        self.steps.append(outcome)
        if outcome.step % (self.cfg.local_steps or 1) and outcome.step < self.cfg.max_steps:
            return None
        targets, learned, losses, norms, skipped, tokens, computing, waiting, busy, save = self.meet()
        for number, team in enumerate(self.teams):
            if skipped[team[0]] and self.job.dtype != torch.float16:
                console.warn(f"worker {number} skipped {skipped[team[0]]:.0f} non-finite steps of this round")
        sending, total = time.monotonic(), sum(learned)
        if not (total and self.outer_step(learned[self.team[0]] / total)):
            self.go_back()
            total = math.nan
        waiting = [wait + max(busy) - own + time.monotonic() - sending for wait, own in zip(waiting, busy, strict=True)]
        loss, norm = sum(losses) / total, sum(norms) / total
        return Outcome(outcome.step, int(sum(targets)), loss, norm, tokens, computing, waiting, any(save))

    @torch.no_grad()
    def outer_step(self, weight: float) -> bool:
        """Average the changes, weighted by the targets each worker learned from. False if they are not finite."""
        sizes = [p.numel() for p in self.params.values()]
        change = torch.zeros(sum(sizes), dtype=torch.bfloat16, device=self.all.device)  # fp16 would lose small ones
        pieces = dict(zip(self.params, change.split(sizes), strict=True))
        if self.job.ranks.rank == 0:  # the change crosses the slow link once, not once for each GPU
            for name, p in self.params.items() if weight else ():
                pieces[name].copy_((weight * (self.shared[name].to(p.device) - p)).flatten())
            if len(self.teams) > 1:
                dist.all_reduce(change, group=self.leaders)
        if len(self.team) > 1:
            dist.broadcast(change, src=self.team[0], group=self.job.ranks.gradients)
        if not change.isfinite().all():
            return False
        for name, shared in self.shared.items():  # a tensor at a time, so that no fp32 copy of it all is needed
            shared.grad = pieces[name].view_as(shared).to("cpu", torch.float32)
            self.outer.step()
            shared.grad = None
            self.params[name].copy_(shared)
        self.remember()
        return True

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
        own = {key: value for key, value in self.start.items() if not key.startswith("model/")}
        yield from ((key, value) for key, value in self.start.items() if key != "scaler")
        yield "local/workers", torch.tensor(len(self.teams))
        for name, shared in self.shared.items():
            if (momentum := self.outer.state[shared].get("momentum_buffer")) is not None:
                yield f"local/momentum/{name}", momentum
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
        elif workers:
            console.row(
                "reset",
                f"the checkpoint had {workers} workers and there are now {len(self.teams)}: all take worker 0's "
                "optimizer state and loss scale; the shared weights and the outer momentum are kept",
            )
        else:
            console.row(
                "reset", "the checkpoint is from a run without --local-steps: the outer momentum starts at zero"
            )

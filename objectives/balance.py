"""--balance-loss W: keep a mixture's experts equally busy, by Switch Transformer's loss as transformers has it.

    experts * sum(f * p)    f: how often a token picks each expert    p: the mean probability that routers give it

Both are means over the step's whole batch and all layers, and their product is no sum over micro-batches. So a
forward without gradients first counts f on all ranks. With f known, each token adds a gradient of its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from config import Config
from data import Batch, Loader, MicroBatch
from errors import UserError
from modeling import parts
from modeling.building import meta_model
from modeling.derived import Derived
from objective import Course, Objective, Runner
from system.shares import Shares
from tokenizing.rows import Rows


def routers(lm: nn.Module) -> dict[nn.Module, int]:
    """Each router, with the place of its scores among its outputs. A model declares these for transformers."""
    declared = [(getattr(module, "_can_record_outputs", None) or {}).get("router_logits") for module in lm.modules()]
    return {module: kind.index for kind in filter(None, declared) for module in lm.modules()
            if isinstance(module, kind.target_class)}  # fmt: skip


def real_tokens(micro: MicroBatch) -> Tensor:
    """Which tokens count: those up to each sequence's last target. Padding depends on how rows are packed."""
    places = torch.arange(micro.inputs.numel(), device=micro.inputs.device)
    sequence = (
        places // micro.inputs.shape[1] if micro.positions is None else (micro.positions == 0).flatten().cumsum(0) - 1
    )
    last = torch.full_like(places, -1).scatter_reduce_(0, sequence[micro.where], micro.where, "amax")
    return places <= last[sequence]


@dataclass(frozen=True)
class Replay(Loader):
    """A loader that hands a Runner the micro-batches of a step, and not rows to arrange."""

    micros: tuple[MicroBatch, ...] = ()

    def validation(self, rows: Rows, shares: Shares) -> Iterator[MicroBatch]:
        return (micro.to(self.ranks.device) for micro in self.micros if not self.ranks.peers.stop.is_set())


class Balance(Objective):
    compiles = False  # the compiler would take in its hooks

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.last: dict[str, float] = {}
        self.sums: list[Tensor] | None = None  # while counting: the picks and the probabilities of each router's call
        self.real: Tensor | None = None  # only during a forward, and so not while a block is recomputed
        self.slope = torch.zeros(())  # of the loss, by one token's probability for each expert

    def check(self, course: Course) -> None:
        if not routers(meta_model(course.cfg, course.architecture, torch.float32, Derived())):
            raise UserError(f"{self.cfg.model} has no routers, so it is no mixture of experts; drop --balance-loss")

    def before_first_step(self, course: Course, runner: Runner) -> None:
        self.top_k = parts.top_k(course.architecture.get_text_config())
        runner.model.register_forward_pre_hook(self.enter)
        runner.model.register_forward_hook(lambda *_: setattr(self, "real", None), always_call=True)
        for router, index in routers(runner.model).items():
            router.register_forward_hook(partial(self.routed, index))

    def before_step(self, batch: Batch, course: Course, runner: Runner) -> None:
        self.count_picks(Replay(**vars(runner.loader), micros=tuple(batch.micros)), course, runner)
        self.slope *= batch.targets  # a micro-batch's weight divides by them

    def count_picks(self, step: Replay, course: Course, runner: Runner) -> None:
        self.sums = []
        try:
            runner.run(step, course.train)
            mine = torch.stack(self.sums).double().sum(0).tolist() if self.sums else []
        finally:
            self.sums = None
        picks, probabilities = torch.tensor([each for each in course.ranks.peers.gather(mine) if each]).sum(0)
        tokens = max(1.0, float(picks.sum()) / self.top_k)  # each once for every layer
        by_probability = len(picks) * picks / tokens**2
        self.last = {"balance_loss": float(by_probability @ probabilities)}
        self.slope = (by_probability * (self.cfg.balance_loss or 0)).to(course.ranks.device)

    def facts(self) -> dict[str, float]:
        return self.last

    def enter(self, model: nn.Module, args: tuple[Any, ...]) -> None:
        if self.sums is None and not torch.is_grad_enabled():  # an evaluation or a sample
            return
        micro: MicroBatch = args[0]
        scale: Callable[[Tensor], Tensor] = args[1] if args[1:] else lambda x: x
        self.real, self.factor = real_tokens(micro)[:, None], scale(self.slope.new_full((), micro.weight))

    def routed(self, index: int, router: nn.Module, args: Any, output: Any) -> None:
        scores = output[index] if isinstance(output, tuple) else output
        if self.real is None or (self.sums is None and not scores.requires_grad):
            return
        are_logits = "Gemma" not in type(router).__name__  # its routers return probabilities
        p = scores.detach().flatten(0, -2).float()
        p = p.softmax(1) if are_logits else p
        if self.sums is not None:
            picked = torch.zeros_like(p).scatter_(1, p.topk(self.top_k).indices, 1)
            self.sums.append(torch.stack([(picked * self.real).sum(0), (p * self.real).sum(0)]))
        else:
            gradient = p * (self.slope - (p * self.slope).sum(1, keepdim=True)) if are_logits else self.slope
            extra = (gradient * self.real * self.factor).view_as(scores).to(scores.dtype)
            scores.register_hook(lambda grad: grad + extra)

"""--dpo BETA: direct preference optimization (Rafailov et al.), on pairs of a chosen and a rejected answer.

    reward = BETA * (log p(answer) - log p_reference(answer))       loss = -log sigmoid(chosen reward - rejected reward)

The reference is the model as the run finds it. So before the first step, and before any checkpoint is loaded, the
model scores the pairs that the run will meet. Those two numbers a pair go into every checkpoint, and no second
model is ever needed. It goes on top of any other technique that takes one step for one batch.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import checkpoint
from control import Ranks, leave
from data import Batch, Loader, MicroBatch, Share, collate, first_fit, rows_of_the_run
from errors import Stopped, UserError
from job import Job
from runtime import console
from runtime.shares import Shares, divide
from strategy import NamedTensors, Outcome, Strategy
from tokenizing.mixture import MixedRows
from tokenizing.rows import PairRows, Row, Rows

KEYS, SCORES = "dpo/pairs", "dpo/reference"  # in a checkpoint
AT_ONCE = 256  # pairs that the reference scores between two messages
TIE = 0.01  # nats. An untrained model's margins are rounding, whose sign would depend on the hardware


def apply(plain: Strategy, job: Job) -> Strategy:
    dpo = Preferences(plain, job)
    return replace(
        plain,
        wrap=dpo.wrap,
        batches=dpo.batches,
        agree=dpo.agree,
        val_loss=dpo.val_loss,
        state=dpo.state,
        load_state=dpo.load_state,
        facts=lambda: plain.facts() | dpo.validated,
    )


@dataclass(frozen=True, kw_only=True)
class Pairs(MicroBatch):
    keys: list[int]
    answer: Tensor  # for each target: 2 * its pair's place, plus 1 if it is rejected
    reference: Tensor  # (pairs, 2)

    def log_probs(self, losses: Tensor) -> Tensor:
        """(pairs, 2), from each target's loss. By a mask, since a GPU's index_add sums in another order each time."""
        mask = self.answer == torch.arange(self.reference.numel(), device=losses.device)[:, None]
        return -(mask * losses).sum(1).view(-1, 2)


def pair(rows: Rows, number: int) -> tuple[int, Row, Row]:
    if isinstance(rows, MixedRows):
        rows, number = rows.find(number)
    assert isinstance(rows, PairRows)
    return rows.pair(number)


@dataclass(frozen=True, kw_only=True)
class PairLoader(Loader):
    """Keeps each pair in one micro-batch."""

    objective: Callable[[Any, Tensor], Tensor]
    reference: dict[int, list[float]]
    only: Sequence[int] | None = None  # the rows that `validation` goes through, if not all

    def groups(self, rows: Rows, numbers: Sequence[int]) -> list[list[int]]:
        numbers = sorted(numbers, key=lambda number: -rows.lengths[number])
        if self.micro_batch_tokens and self.traits.plain_head and self.traits.unmasked:
            places = first_fit(rows.lengths[numbers].tolist(), self.micro_batch_tokens)
            return [[numbers[place] for place in group] for group in places]
        size = self.micro_batch_size if self.traits.plain_head or self.cfg.micro_batch_size else 1
        return [numbers[at : at + size] for at in range(0, len(numbers), size)]

    def lines(self, answers: list[Row]) -> list[list[Row]]:
        return [answers] if self.traits.unmasked else [[answer] for answer in answers]

    def arrange(self, rows: Rows, numbers: Sequence[int]) -> Iterator[list[list[Row]]]:
        for group in self.groups(rows, numbers):
            yield self.lines([answer for number in group for answer in pair(rows, number)[1:]])

    def micro_batches(self, rows: Rows, numbers: Sequence[int]) -> Iterator[MicroBatch]:
        pin = self.ranks.device.type == "cuda"
        for group in self.groups(rows, numbers):
            pairs = [pair(rows, number) for number in group]
            keys, answers = [key for key, _, _ in pairs], [answer for item in pairs for answer in item[1:]]
            own = (
                torch.from_numpy(np.repeat(np.arange(len(answers)), [wanted.sum() for _, wanted in answers])),
                torch.tensor([self.reference[key] for key in keys] if self.only is None else [[0.0, 0.0]] * len(keys)),
            )
            answer, reference = (tensor.pin_memory() if pin else tensor for tensor in own)
            micro = replace(collate(self.lines(answers), 0, pin, bool(self.traits.unmasked)), objective=self.objective)
            yield Pairs(**vars(micro), keys=keys, answer=answer, reference=reference)

    def load(self, rows: Rows, share: Share) -> Batch:
        """The step's loss is the mean over its pairs, and not over their targets."""
        return replace(super().load(rows, replace(share, targets=share.size)), targets=share.targets)

    def validation(self, rows: Rows, shares: Shares) -> Iterator[MicroBatch]:
        numbers = np.arange(len(rows)) if self.only is None else np.array(self.only)
        mine = numbers[divide(rows.lengths[numbers].tolist(), shares.weights)[self.ranks.rank]].tolist()
        for micro in self.micro_batches(rows, mine):
            if self.ranks.peers.stop.is_set():
                return
            yield micro.to(self.ranks.device)


class Preferences:
    def __init__(self, plain: Strategy, job: Job) -> None:
        self.plain, self.job, self.beta = plain, job, job.cfg.dpo or 0.0
        self.reference: dict[int, list[float]] = {}  # by a pair's key: the log-probabilities of its two answers
        self.leads: list[Tensor] = []  # of the chosen answers over the rejected, in nats, on this rank
        self.validated: dict[str, float] = {}

    def objective(self, micro: Pairs, losses: Tensor) -> Tensor:
        gains = micro.log_probs(losses) - micro.reference
        lead = gains[:, 0] - gains[:, 1]
        self.leads.append(lead.detach())
        return -F.logsigmoid(self.beta * lead).sum()

    def for_pairs(self, loader: Loader) -> PairLoader:
        return PairLoader(**vars(loader), objective=self.objective, reference=self.reference)

    def wrap(self, job: Job, model: Any) -> nn.Module:
        """The last moment at which the model is the reference."""
        wrapped = self.plain.wrap(job, model)
        if saved := job.saved:
            kept = dict(checkpoint.broadcast(lambda: checkpoint.read(Path(saved.path), is_ours), job.ranks))
            self.reference |= zip(kept[KEYS].tolist(), kept[SCORES].tolist(), strict=True) if kept else ()
        loader = self.for_pairs(Loader(job.cfg, job.ranks, job.micro_batch_size, model.traits, job.micro_batch_tokens))
        try:
            if not job.cfg.eval_only:
                self.score_reference(model, loader, job.train, rows_of_the_run(job.train, job.cfg), "training")
            self.score_reference(model, loader, job.val, range(len(job.val)), "validation")
        except Stopped:  # there is nothing to save, and Peers is about to say so and end the process
            time.sleep(5)
            leave(0)
        return wrapped

    def score_reference(self, model: Any, loader: PairLoader, rows: Rows, numbers: Sequence[int], use: str) -> None:
        missing = [number for number in numbers if pair(rows, number)[0] not in self.reference]
        found: list[tuple[list[int], Tensor]] = []

        def note(micro: Pairs, losses: Tensor) -> Tensor:
            found.append((micro.keys, micro.log_probs(losses)))
            return losses.sum()

        shown = -console.PLAIN_SECONDS - 1.0
        for done in range(0, len(missing), AT_ONCE):
            if time.monotonic() > shown + console.PLAIN_SECONDS:
                shown, total = time.monotonic(), console.plural(len(missing), f"{use} pair")
                console.row("reference", f"{done:,} of {total}" if done else f"the starting model scores {total}")
            some = replace(loader, objective=note, only=missing[done : done + AT_ONCE])
            if not np.isfinite(self.plain.val_loss(replace(self.job, val=rows), model, some)):
                raise UserError("the starting model's loss is not finite; try --precision fp32, or check its weights")
            mine = [item for keys, scores in found for item in zip(keys, scores.tolist(), strict=True)]
            self.reference |= (item for items in self.job.ranks.peers.gather(mine) for item in items)
            found.clear()

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        return self.plain.batches(job, self.for_pairs(loader), done)

    def rewards(self, ranks: Ranks) -> dict[str, float]:
        """Over all ranks, since the last call."""
        leads, self.leads = torch.cat(self.leads).tolist() if self.leads else [], []
        pairs, won, total = map(sum, ranks.exchange([len(leads), sum(lead > TIE for lead in leads), sum(leads)]))
        return {"reward_accuracy": won / pairs, "reward_margin": self.beta * total / pairs}

    def agree(self, ranks: Ranks, mine: Outcome) -> Outcome:
        outcome = self.plain.agree(ranks, mine)
        return replace(outcome, facts=outcome.facts | self.rewards(ranks))

    def val_loss(self, job: Job, model: Any, loader: Loader) -> float:
        by_target = self.plain.val_loss(job, model, self.for_pairs(loader))
        self.validated = {f"val_{name}": value for name, value in self.rewards(job.ranks).items()}
        return by_target * int(job.val.targets.sum()) / len(job.val)

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
        yield from self.plain.state(model, optimizer)
        yield KEYS, torch.tensor(list(self.reference))
        yield SCORES, torch.tensor(list(self.reference.values()))

    def load_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, tensors: NamedTensors) -> None:
        self.plain.load_state(model, optimizer, (item for item in tensors if not is_ours(item[0])))


def is_ours(name: str) -> bool:
    return name in (KEYS, SCORES)

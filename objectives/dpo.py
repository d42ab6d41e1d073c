"""--dpo BETA: direct preference optimization (Rafailov et al.), on pairs of a chosen and a rejected answer.

    reward = BETA * (log p(answer) - log p_reference(answer))       loss = -log sigmoid(chosen reward - rejected reward)

The reference is the model as the run finds it. So before the first step, and before any checkpoint is loaded, the
model scores the pairs that the run will meet. Those two numbers a pair go into every checkpoint, and no second
model is ever needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import Config
from control import Ranks
from data import Loader, MicroBatch, collate
from errors import UserError
from modeling.head import Head
from objective import Course, Objective, Runner, in_parts, rows_of_the_run
from tokenizing.packing import first_fit
from tokenizing.rows import PairRows, Row, Rows, find_row

AT_ONCE = 256  # pairs that the reference scores between two messages
TIE = 0.01  # nats. An untrained model's margins are rounding, whose sign would depend on the hardware


@dataclass(frozen=True, kw_only=True)
class Pairs(MicroBatch):
    keys: list[int]
    answer: Tensor  # for each target: 2 * its pair's place, plus 1 if it is rejected
    reference: Tensor  # (pairs, 2)

    def log_probs(self, losses: Tensor) -> Tensor:
        """Each answer's log-probability, as (pairs, 2). A mask adds them, since a GPU's index_add is not repeatable."""
        mask = self.answer == torch.arange(self.reference.numel(), device=losses.device)[:, None]
        return -(mask * losses).sum(1).view(-1, 2)


def pair(rows: Rows, number: int) -> tuple[int, Row, Row]:
    """A row's key, its chosen conversation and its rejected one."""
    rows, number = find_row(rows, number)
    assert isinstance(rows, PairRows)
    return rows.pair(number)


@dataclass(frozen=True, kw_only=True)
class PairLoader(Loader):
    """A loader that keeps both answers of a pair in one micro-batch."""

    reference: dict[int, list[float]]

    def groups(self, rows: Rows, numbers: Sequence[int]) -> list[list[int]]:
        if self.traits.shares_prefixes:
            return list(self.by_prefix(rows, numbers))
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
        for group in self.groups(rows, numbers):
            pairs = [pair(rows, number) for number in group]
            keys, answers = [key for key, _, _ in pairs], [answer for item in pairs for answer in item[1:]]
            micro = Pairs(
                **vars(collate(self.lines(answers), packed=bool(self.traits.unmasked))),
                keys=keys,
                answer=torch.from_numpy(np.repeat(np.arange(len(answers)), [wanted.sum() for _, wanted in answers])),
                reference=torch.tensor([self.reference[key] if self.only is None else [0.0, 0.0] for key in keys]),
            )
            yield self.finished(micro, answers)


class Dpo(Objective[Pairs]):
    name = "dpo"
    reads_pairs = mean_over_rows = lets_rows_share = True
    scores_text = False
    lr_factor, logit_copies = 0.1, 0
    low_enough = 0.05  # this loss falls for as long as the margin grows, while the answers begin to ramble

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.reference: dict[int, list[float]] = {}  # by a pair's key: the log-probabilities of its two answers
        self.leads: list[Tensor] = []  # of the chosen answers over the rejected, in nats, on this rank
        self.own_leads: list[Tensor] = []  # the same without the reference: what the model itself prefers
        self.validated: dict[str, float] = {}

    @property
    def beta(self) -> float:
        return self.cfg.dpo or 0.0

    def check_without_a_run(self) -> None:
        raise UserError("--dpo compares a run with the model that it began from; give that run's folder as --out")

    def loader(self, loader: Loader) -> Loader:
        return PairLoader(**vars(super().loader(loader)), reference=self.reference)

    def loss(self, micro: Pairs, head: Head) -> Tensor:
        log_probs = micro.log_probs(head.cross_entropies(micro.targets))
        gains = log_probs - micro.reference
        lead = gains[:, 0] - gains[:, 1]
        self.leads.append(lead.detach())
        self.own_leads.append((log_probs[:, 0] - log_probs[:, 1]).detach())
        return -F.logsigmoid(self.beta * lead).sum()

    def before_first_step(self, course: Course, runner: Runner) -> None:
        if not course.cfg.eval_only:
            self.score_reference(runner, course.train, rows_of_the_run(course.train, course.cfg), "training")
        self.score_reference(runner, course.val, range(len(course.val)), "validation")

    def score_reference(self, runner: Runner, rows: Rows, numbers: Sequence[int], use: str) -> None:
        missing = [number for number in numbers if pair(rows, number)[0] not in self.reference]
        found: list[tuple[list[int], Tensor]] = []

        def note(micro: Pairs, head: Head) -> Tensor:
            losses = head.cross_entropies(micro.targets)
            found.append((micro.keys, micro.log_probs(losses)))
            return losses.sum()

        loader = replace(self.loader(runner.loader), annotate=lambda micro, rows: replace(micro, loss=note))
        for some in in_parts(missing, AT_ONCE, "reference", "the starting model scores", f"{use} pair"):
            runner.over(rows, some, loader)
            mine = [item for keys, scores in found for item in zip(keys, scores.tolist(), strict=True)]
            self.reference |= (item for items in loader.ranks.peers.gather(mine) for item in items)
            found.clear()

    def step_metrics(self, ranks: Ranks) -> dict[str, float]:
        """The rewards of the pairs that any rank has computed since the last call."""
        leads, own = torch.cat(self.leads + self.own_leads).view(2, -1).tolist() if self.leads else ([], [])
        self.leads, self.own_leads = [], []
        mine = [len(leads), sum(lead > TIE for lead in leads), sum(leads), sum(lead > TIE for lead in own)]
        pairs, won, total, preferred = map(sum, ranks.exchange(mine))
        rewards = {"reward_accuracy": won / pairs, "reward_margin": self.beta * total / pairs}
        return rewards | {"preference_accuracy": preferred / pairs}

    def after_evaluation(self, ranks: Ranks) -> None:
        self.validated = {f"val_{name}": value for name, value in self.step_metrics(ranks).items()}

    def facts(self) -> dict[str, float]:
        return self.validated

    def state(self) -> dict[str, Tensor]:
        return {"pairs": torch.tensor(list(self.reference)), "reference": torch.tensor(list(self.reference.values()))}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        if tensors:
            self.reference |= zip(tensors["pairs"].tolist(), tensors["reference"].tolist(), strict=True)

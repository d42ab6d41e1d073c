"""--keep W: against forgetting, each step also holds the model to its own starting odds on a passage of general text.

    a step's loss = the data's loss + W * the mean over the passage of KL(starting model || model)

The text has no chat template. Rehearsing the starting model's own replies would fight a persona, whose point is to
reply otherwise. And it is only read, never learnt: the KL is 0 until the data moves the model.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data import Batch, MicroBatch, epoch_order
from errors import UserError
from modeling.head import Head
from objective import Course, Runner
from objectives.distillation import Taught, by_class, divergence
from objectives.general_text import TEXT
from system import console
from tokenizing import template
from tokenizing.rows import Row, TextRows

TOKENS, TOP = 64, 32  # in a passage, and the likeliest that are kept for each of them
UNREADABLE = 0.5  # of the loss of a blind guess; a model that does worse on the text has nothing of it to keep


class Passages(TextRows):
    are_even = False  # or the loader would pad them to --seq-len


class Rehearsal:
    """All ranks rehearse the same passage, so no split has to divide it. `copies` of its gradient get added up."""

    def __init__(self, course: Course, copies: int) -> None:
        self.weight = (course.cfg.keep or 0) / copies
        self.course, self.cfg, tokenizer = course, course.cfg, course.tokenizer
        self.vocabulary = course.architecture.get_text_config().vocab_size
        lines = TEXT.splitlines(keepends=True)  # or the tokenizer would warn of a text beyond the context
        ids = [token for line in tokenizer(lines, add_special_tokens=False).input_ids for token in line]
        stream = np.array([token for token in ids if token < self.vocabulary], dtype=np.int64)
        self.passages = Passages(stream, min(TOKENS, self.cfg.seq_len), template.opening(tokenizer))
        self.odds: dict[int, list[list[list[float]]]] = {}  # by passage: the likeliest tokens, and their log odds

    def number_at(self, step: int) -> int:
        epoch, place = divmod(step - 1, len(self.passages))
        return int(epoch_order(self.passages, self.cfg.seed, epoch)[place])

    def score(self, runner: Runner) -> None:
        """Take the starting model's odds. A passage is computed alone, so a resumed run gets the same bits again."""
        self.loader = replace(runner.loader, micro_batch_size=1, micro_batch_tokens=0)
        steps = range(self.course.done + 1, self.cfg.last_step + 1)[: 2 * len(self.passages)]
        if not (steps and len(self.passages)):
            return
        if self._score(runner, [0]) > UNREADABLE * math.log(self.vocabulary):
            self.odds = {}
            return
        self._score(runner, sorted({*map(self.number_at, steps)} - {0}))
        console.row("keep", f"each step also rehearses {self.passages.lengths[0]} tokens of general text")

    def _score(self, runner: Runner, numbers: list[int]) -> float:
        """Returns the mean cross-entropy on these passages."""
        found, by_tokens = {}, {self.passages[number][0].tobytes(): number for number in numbers}

        def note(row: Row, micro: MicroBatch, head: Head) -> Tensor:
            log_probs = torch.cat(list(head.logits())).log_softmax(1)
            top = log_probs.topk(min(TOP, self.vocabulary - 1)).indices
            found[by_tokens[row[0].tobytes()]] = [top.tolist(), by_class(log_probs, top).tolist()]
            return -log_probs.gather(1, micro.targets[:, None]).sum()

        loader = replace(self.loader, annotate=lambda micro, rows: replace(micro, loss=partial(note, rows[0])))
        loss = runner.over(self.passages, numbers, loader) if numbers else 0.0
        if not math.isfinite(loss):
            raise UserError("the starting model's loss is not finite; try --precision fp32, or check its weights")
        for scored in self.course.ranks.peers.gather(list(found.items())):
            self.odds.update(scored)
        return loss * self.passages.targets.sum() / max(1, self.passages.targets[numbers].sum())

    def added_to(self, batch: Batch) -> Batch:
        if not self.odds:
            return batch
        top, log_probs = map(torch.tensor, self.odds[number := self.number_at(batch.step)])

        def taught(micro: MicroBatch, rows: list[Row]) -> Taught:
            micro = replace(micro, loss=_loss, weight=self.weight / len(top), last=False)
            return Taught(**vars(micro), top=top, log_probs=log_probs)

        passage = replace(self.loader, annotate=taught).micro_batches(self.passages, [number])
        return replace(batch, micros=[*passage, *batch.micros])


def _loss(micro: Taught, head: Head) -> Tensor:
    """It has the KL's gradient but the value 0, so that the loss in the log is still the data's."""
    total = head.total(lambda logits, *odds: divergence(logits.log_softmax(1), *odds), micro.top, micro.log_probs)
    return total - total.detach()

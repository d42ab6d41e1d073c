"""--keep W: against forgetting, each step also holds the model to its own starting odds on a passage of general text.

    a step's loss = the data's loss + W * the mean over the passage of KL(starting model || model)

The text is only read, never learnt: the KL is 0 until the data moves the model. It is laid out as a chat, so that the
model goes on answering such questions. But a persona's point is to answer them otherwise, so beside data that is talk,
the text has no template and holds only the knowledge.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data import Batch, MicroBatch, epoch_order
from modeling import architecture
from modeling.head import Head
from objective import Course, Runner
from objectives.distillation import Taught, by_class, divergence
from objectives.general_text import TEXT
from system import console
from tokenizing import template
from tokenizing.prompting import asked_plainly
from tokenizing.rows import ListedRows, Row, TextRows

TOKENS, TOP = 64, 32  # in a passage of plain text, and the likeliest that are kept for each of them
UNREADABLE = 0.5  # of the loss of a blind guess; a model that does worse on the text has nothing of it to keep


def _passages(course: Course, beside_talk: bool) -> ListedRows:
    tokenizer, context = course.tokenizer, architecture.context(course.architecture) or math.inf
    vocabulary = course.architecture.get_text_config().vocab_size
    chats = [] if beside_talk else [row for row in _as_chats(tokenizer) if len(row[1]) <= context]
    rows = chats or _as_text(tokenizer, int(min(TOKENS, context)))
    return ListedRows([(ids, wanted) for ids, wanted in rows if ids.max() < vocabulary])


def _as_chats(tokenizer: Any) -> list[Row]:
    answers, rows = dict(pair.split("\n", 1) for pair in TEXT.strip().split("\n\n")), []
    for question, prompt in asked_plainly(tokenizer, answers).items() if tokenizer.chat_template else ():
        ids = np.array(prompt + tokenizer.encode(answers[question], add_special_tokens=False))
        rows.append((ids, np.arange(1, len(ids)) >= len(prompt)))
    return rows


def _as_text(tokenizer: Any, length: int) -> list[Row]:
    lines = TEXT.splitlines(keepends=True)  # or the tokenizer would warn of a text beyond the context
    stream = np.array([token for line in tokenizer(lines, add_special_tokens=False).input_ids for token in line])
    rows = TextRows(stream, length, template.opening(tokenizer))
    return [rows[number] for number in range(len(rows))]


class Rehearsal:
    """All ranks rehearse the same passage, so no split has to divide it. `copies` of its gradient get added up."""

    def __init__(self, course: Course, copies: int, beside_talk: bool) -> None:
        self.course, self.cfg, self.passages = course, course.cfg, _passages(course, beside_talk)
        self.weight, self.vocabulary = (self.cfg.keep or 0) / copies, course.architecture.get_text_config().vocab_size
        self.odds: dict[int, list[list[list[float]]]] = {}  # by passage: the likeliest tokens, and their log odds

    def number_at(self, step: int) -> int:
        epoch, place = divmod(step - 1, len(self.passages))
        return int(epoch_order(self.passages, self.cfg.seed, epoch)[place])

    def score(self, runner: Runner) -> None:
        """Take the starting model's odds. A passage is computed alone, so a resumed run gets the same bits again."""
        self.loader = replace(runner.loader, micro_batch_size=1, micro_batch_tokens=0)
        # Any stretch of twice as many steps as passages has a whole epoch of them.
        steps = range(self.course.done + 1, self.cfg.last_step + 1)[: 2 * len(self.passages)]
        if not (steps and len(self.passages)):
            return
        if self._score(runner, [0]) > UNREADABLE * math.log(self.vocabulary) and "keep" not in self.cfg.typed:
            self.odds = {}
            return
        console.row("keep", "each step also rehearses a short passage of general text, against forgetting")
        self._score(runner, sorted({*map(self.number_at, steps)} - {0}))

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
        for scored in self.course.ranks.peers.gather(list(found.items())):
            self.odds.update(scored)
        return loss * self.passages.targets.sum() / max(1, self.passages.targets[numbers].sum())

    def added_to(self, batch: Batch) -> Batch:
        # In step 1 the KL's gradient is only rounding, which Adam would blow up wherever the data gives none.
        if not self.odds or batch.step == 1:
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

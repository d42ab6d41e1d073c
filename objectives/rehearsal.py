"""--keep W: against forgetting, each step also rehearses a passage of general text. A passage is held or learnt:

    held:    loss += W * the mean over the passage of KL(starting model || model), which is 0 until the data moves it
    learnt:  loss += W / 5 * its mean cross-entropy

Beside labels or JSON, general chats are held. That would also stop a model from taking on a persona or recalling notes,
so beside plain text or catchphrases the short answers are learnt. Beside other talk, the text is held with no template.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from data import Batch, MicroBatch, epoch_order
from modeling import architecture
from modeling.head import Head
from objective import Course, Runner
from objectives import general_rows
from objectives.distillation import Taught, by_class, divergence
from objectives.general_text import LONG_ANSWERS
from system import console
from tokenizing.row_records import short_hash
from tokenizing.rows import ListedRows, Row

TOKENS, TOP = 64, 32  # in a passage of plain text, and the likeliest that are kept for each of them
LEARNT = 0.2  # times W is the weight of a cross-entropy, which pulls harder than a KL that starts at 0
UNREADABLE = 0.5  # of the loss of a blind guess; a model that does worse has no such skill to keep
Data = Literal["text", "talk", "answers"]  # the last are labels or JSON


def _that_fit(course: Course, rows: list[Row]) -> list[Row]:
    context = architecture.context(course.architecture) or math.inf
    vocabulary = course.architecture.get_text_config().vocab_size
    return [(ids, wanted) for ids, wanted in rows if len(wanted) <= context and ids.max() < vocabulary]


def _learnt_and_held(course: Course, data: Data, end: list[Row]) -> tuple[list[Row], list[Row]]:
    tokenizer = course.tokenizer
    if data == "talk":
        return general_rows.in_character(course), []
    if data == "text" and end:
        ids, wanted = end[0]
        short = general_rows.as_chats(tokenizer, end=ids[1:][wanted].tolist())
        # Short answers alone would make every answer short, so a quarter of the passages are long ones.
        return short, 2 * general_rows.as_chats(tokenizer, LONG_ANSWERS)
    return [], general_rows.as_chats(tokenizer)


class Rehearsal:
    """All ranks rehearse the same passage, so no split has to divide it. `copies` of its gradient get added up."""

    def __init__(self, course: Course, copies: int, data: Data) -> None:
        length = min(TOKENS, architecture.context(course.architecture) or TOKENS)
        text = _that_fit(course, general_rows.as_text(course.tokenizer, length))
        end = _that_fit(course, general_rows.end_of_a_turn(course.tokenizer))
        learnt, held = (_that_fit(course, rows) for rows in _learnt_and_held(course, data, end))
        self.course, self.cfg, self.passages = course, course.cfg, ListedRows(learnt + held or text)
        self.first_held, self.in_character = len(learnt), data == "talk" and bool(learnt)
        # A model that cannot predict the first has no such knowledge, and one that fails the second is a base model.
        self.probes = text[:1] + end
        self.weight, self.vocabulary = (self.cfg.keep or 0) / copies, course.architecture.get_text_config().vocab_size
        self.is_on = False
        self.odds: dict[int, list[list[list[float]]]] = {}  # by a passage's hash: the top tokens and their log odds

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
        self.is_on = "keep" in self.cfg.typed or self._can_read_and_chat(runner)
        if not self.is_on:
            return console.row("keep", "off, since this is a base model or one that cannot read English")
        what = "a general answer in the data's catchphrases" if self.in_character else "a short passage of general text"
        console.row("keep", f"each step also rehearses {what}, against forgetting")
        held = {short_hash(*self.passages[n]): n for n in map(self.number_at, steps) if n >= self.first_held}
        if held:
            self._score(runner, sorted(held.values()))

    def _can_read_and_chat(self, runner: Runner) -> bool:
        losses = [runner.over(ListedRows([row]), [0], self.loader) for row in self.probes]
        return max(losses, default=0.0) <= UNREADABLE * math.log(self.vocabulary)

    def _score(self, runner: Runner, numbers: list[int]) -> None:
        found = {}

        def note(row: Row, micro: MicroBatch, head: Head) -> Tensor:
            log_probs = torch.cat(list(head.logits())).log_softmax(1)
            top = log_probs.topk(min(TOP, self.vocabulary - 1)).indices
            found[short_hash(*row)] = [top.tolist(), by_class(log_probs, top).tolist()]
            return -log_probs.gather(1, micro.targets[:, None]).sum()

        loader = replace(self.loader, annotate=lambda micro, rows: replace(micro, loss=partial(note, rows[0])))
        runner.over(self.passages, numbers, loader)
        for scored in self.course.ranks.peers.gather(list(found.items())):
            self.odds.update(scored)

    def added_to(self, batch: Batch) -> Batch:
        # In step 1 the KL's gradient is only rounding, which Adam would blow up wherever the data gives none.
        if not self.is_on or batch.step == 1:
            return batch
        number = self.number_at(batch.step)

        def taught(micro: MicroBatch, rows: list[Row]) -> MicroBatch:
            micro = replace(micro, weight=self.weight / len(micro.targets), last=False)
            if number < self.first_held:
                return replace(micro, loss=_cross_entropy, weight=LEARNT * micro.weight)
            top, log_probs = map(torch.tensor, self.odds[short_hash(*rows[0])])
            return Taught(**vars(replace(micro, loss=_divergence)), top=top, log_probs=log_probs)

        passage = replace(self.loader, annotate=taught).micro_batches(self.passages, [number])
        return replace(batch, micros=[*passage, *batch.micros])


def _unlogged(loss: Tensor) -> Tensor:
    """It has the loss's gradient but the value 0, so that the loss in the log is still the data's."""
    return loss - loss.detach()


def _cross_entropy(micro: MicroBatch, head: Head) -> Tensor:
    return _unlogged(head.cross_entropy(micro.targets))


def _divergence(micro: Taught, head: Head) -> Tensor:
    odds = micro.top, micro.log_probs
    return _unlogged(head.total(lambda logits, *odds: divergence(logits.log_softmax(1), *odds), *odds))

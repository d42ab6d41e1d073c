"""--keep W: against forgetting, each step also holds the model to its own starting odds on a passage of general text.

    a step's loss = the data's loss + W * the mean over the passage of KL(starting model || model)

The KL is 0 until the data moves the model. The passage is a chat, so that the model goes on answering such questions.
But a persona's point is to answer them otherwise, so beside talk the passage has no template and holds only the
knowledge. Better still is an answer in the persona's own catchphrases, if it has any. The starting model never spoke
like that and has no useful odds there, so such an answer is learnt by cross-entropy.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from data import Batch, MicroBatch, epoch_order
from modeling import architecture
from modeling.head import Head
from objective import Course, Runner
from objectives import general_rows
from objectives.distillation import Taught, by_class, divergence
from system import console
from tokenizing.rows import ListedRows, Row

TOKENS, TOP = 64, 32  # in a passage of plain text, and the likeliest that are kept for each of them
IN_CHARACTER = 0.2  # times W is the weight of a cross-entropy, which pulls harder than a KL that starts at 0
UNREADABLE = 0.5  # of the loss of a blind guess; a model that does worse has no such skill to keep


def _that_fit(course: Course, rows: list[Row]) -> list[Row]:
    context = architecture.context(course.architecture) or math.inf
    vocabulary = course.architecture.get_text_config().vocab_size
    return [(ids, wanted) for ids, wanted in rows if len(wanted) <= context and ids.max() < vocabulary]


class Rehearsal:
    """All ranks rehearse the same passage, so no split has to divide it. `copies` of its gradient get added up."""

    def __init__(self, course: Course, copies: int, beside_talk: bool) -> None:
        tokenizer, length = course.tokenizer, min(TOKENS, architecture.context(course.architecture) or TOKENS)
        chats = general_rows.in_character(course) if beside_talk else general_rows.as_chats(tokenizer)
        chats, text = _that_fit(course, chats), _that_fit(course, general_rows.as_text(tokenizer, length))
        self.course, self.cfg, self.passages = course, course.cfg, ListedRows(chats or text)
        self.in_character = beside_talk and bool(chats)
        # A model that cannot predict the first has no such knowledge, and one that fails the second is a base model.
        self.probes = text[:1] + _that_fit(course, general_rows.end_of_a_turn(tokenizer))
        self.weight = (self.cfg.keep or 0) * (IN_CHARACTER if self.in_character else 1) / copies
        self.vocabulary = course.architecture.get_text_config().vocab_size
        self.is_on = False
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
        self.is_on = "keep" in self.cfg.typed or self._can_read_and_chat(runner)
        if not self.is_on:
            return console.row("keep", "off, since this is a base model or one that cannot read English")
        what = "a general answer in the data's catchphrases" if self.in_character else "a short passage of general text"
        console.row("keep", f"each step also rehearses {what}, against forgetting")
        if not self.in_character:
            self._score(runner, sorted({*map(self.number_at, steps)}))

    def _can_read_and_chat(self, runner: Runner) -> bool:
        losses = [runner.over(ListedRows([row]), [0], self.loader) for row in self.probes]
        return max(losses, default=0.0) <= UNREADABLE * math.log(self.vocabulary)

    def _score(self, runner: Runner, numbers: list[int]) -> None:
        found, by_tokens = {}, {self.passages[number][0].tobytes(): number for number in numbers}

        def note(row: Row, micro: MicroBatch, head: Head) -> Tensor:
            log_probs = torch.cat(list(head.logits())).log_softmax(1)
            top = log_probs.topk(min(TOP, self.vocabulary - 1)).indices
            found[by_tokens[row[0].tobytes()]] = [top.tolist(), by_class(log_probs, top).tolist()]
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
            if self.in_character:
                return replace(micro, loss=_cross_entropy)
            top, log_probs = map(torch.tensor, self.odds[number])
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

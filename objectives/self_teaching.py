"""--teacher self: context distillation. The teacher is the starting model, with a context that the student lacks.

That is a system prompt, or the passage that a question was written about. The teacher writes replies with the context
in front of it and scores them, all before the first step. The student learns those odds from the bare prompt.

Questions never cover every fact of a passage, so each step also has the student say some of the passages' sentences.
"""

import math

import numpy as np
import torch
from torch import Tensor

from config import ModelSpec
from data import epoch_order, steps_per_epoch
from modeling.drawing import Drawing
from objective import Course, OtherModel, Runner, in_parts, rows_of_the_run
from objectives.distillation import UNLIKELY, Distillation, fingerprint_of
from planning.records import RowProfile
from reading import passages
from reading.fields import PASSAGE
from reading.masking import MASK
from system import console
from tokenizing import cache
from tokenizing.prompting import asked_plainly
from tokenizing.row_records import short_hash
from tokenizing.rows import ListedRows, Prompt, Row, Rows, StepRows, prompt_of
from tokenizing.typed import Typed

AT_ONCE = 64  # prompts whose replies are cached together, and so the most that a kill can cost
SENTENCES_A_PROMPT = 4
REQUEST, IN_JAPANESE = "Tell me something from the notes.", "メモにあることを一つ教えて。"


class SelfTeaching(Distillation):
    scores_text = False

    def other_models(self, on_card: bool) -> list[tuple[ModelSpec, object]]:
        return []

    def row_profile(self, profile: RowProfile) -> RowProfile:
        return profile.with_replies(
            2 if self.cfg.teacher_system else 3, self.cfg.reply_tokens, self.cfg, in_the_step=False
        )

    def describe_batch(self, width: str) -> str:
        return (
            f"{console.plural(self.cfg.batch_size, 'prompt')}, each with a reply of the teacher's, and any of its own"
        )

    def check(self, course: Course) -> None:
        self.teacher, self.shared = self.cfg, course.architecture.get_text_config().vocab_size
        self.top = min(self.cfg.teacher_top, self.shared - 1)
        console.row("teacher", "the starting model, which sees each prompt with its context")
        if not self.cfg.dry_run:
            self.fingerprint = fingerprint_of(self.teacher, course.ranks)

    def before_loading(self, course: Course, other_model: OtherModel) -> None:
        """The student is the teacher, so no other model is loaded."""

    def before_first_step(self, course: Course, runner: Runner) -> None:
        cfg = self.cfg
        self.epoch = steps_per_epoch(course.train, cfg.batch_size)
        self.written: dict[int, list[np.ndarray]] = {}  # by the hash of the teacher's prompt
        self.keys: dict[int, int] = {}  # from the hash of a student's row to that of the teacher's
        train = [prompt_of(course.train, number) for number in rows_of_the_run(course.train, cfg)]
        val = [prompt_of(course.val, number) for number in range(len(course.val))]
        # The held-out questions are about passages that must be learnt too, unless they are the user's own.
        sources = (course.train, *[course.val] * (not cfg.val_data))
        self.sentences = _sentences([prompt_of(rows, n) for rows in sources for n in range(len(rows))], course)
        self.order = epoch_order(self.sentences, cfg.seed, 0)
        self.write(val, 1, course, runner)
        self.write(train, min(cfg.replies, math.ceil(cfg.max_steps / self.epoch)), course, runner)
        self.rows = ListedRows(
            [
                prompt.with_reply(reply, for_the_teacher=True)
                for prompt in train + val
                for reply in [*self.written[short_hash(prompt.teachers)], prompt.reply]
                if reply is not None
            ]
        )
        self.needed = list(range(len(self.rows)))
        self.score_what_is_new(course, lambda work: work(runner))

    def write(self, prompts: list[Prompt], each: int, course: Course, runner: Runner) -> None:
        """Have the teacher write so many replies to each prompt, unless the first rank has them in its cache."""
        cfg, peers = self.cfg, course.ranks.peers
        for some in in_parts(prompts, AT_ONCE, "teacher", "answering", "prompt"):
            requests = [
                course.request(ids, key=(cfg.seed, short_hash(ids), n))
                for ids in (prompt.teachers for prompt in some)
                for n in range(each)
            ]
            key = ["replies", self.fingerprint, cfg.quantize, [[*request.key, request.limit] for request in requests]]
            if not (replies := peers.from_rank_0(lambda: cache.recall(key))):  # noqa: B023
                assert runner.replies
                replies = runner.replies(requests, Drawing(temperature=1.0))
                peers.from_rank_0(lambda: bool(cache.remembered(key, lambda: replies)))  # noqa: B023
            for place, prompt in enumerate(some):
                self.written[short_hash(prompt.teachers)] = list(map(np.array, replies[place * each :][:each]))

    def rows_for(self, rows: Rows, numbers: list[int], epoch: int) -> list[Row]:
        """Each epoch takes the next of the teacher's replies, and the data's own if it has one."""
        made = []
        for prompt in (prompt_of(rows, number) for number in numbers):
            written = self.written[short_hash(prompt.teachers)]
            for reply in (each for each in (written[epoch % len(written)], prompt.reply) if each is not None):
                made.append(prompt.with_reply(reply))
                self.keys[short_hash(*made[-1])] = short_hash(*prompt.with_reply(reply, for_the_teacher=True))
        return made

    def make_rows(self, step: int, numbers: list[int], course: Course, runner: Runner) -> StepRows:
        rows = self.rows_for(course.train, numbers, (step - 1) // self.epoch)
        count = min(len(self.sentences), SENTENCES_A_PROMPT * self.cfg.batch_size)
        turns = range((step - 1) * count, step * count)
        return StepRows(rows + [self.sentences[self.order[turn % len(self.order)]] for turn in turns])

    def validate(self, rows: Rows, course: Course, runner: Runner) -> float:
        return runner.run(self.loader(runner.loader), ListedRows(self.rows_for(rows, list(range(len(rows))), epoch=0)))

    def scores_for(self, row: Row) -> tuple[Tensor, Tensor]:
        if (key := self.keys.get(short_hash(*row))) is not None:
            return self.scores.read(key)
        # A sentence is learnt as it stands, as if from a teacher that is sure of each token.
        targets = torch.from_numpy(row[0][1:][row[1]]).int()
        sure = torch.tensor([0.0] + [UNLIKELY] * self.top)
        return targets[:, None].expand(-1, self.top), sure.expand(len(targets), -1)


def _sentences(prompts: list[Prompt], course: Course) -> ListedRows:
    """Each sentence of the prompts' passages, as the reply to a request that says nothing about it."""
    texts = dict.fromkeys(MASK.sub("", prompt.columns[PASSAGE]) for prompt in prompts)
    said = list(dict.fromkeys(sentence for text in texts for sentence in passages.sentences(text)))
    if not (said and (asked := asked_plainly(course.tokenizer, (REQUEST, IN_JAPANESE)))):
        return ListedRows([])
    end, rows = int(course.train[0][0][-1]), []
    for text, ids in zip(said, Typed(course.tokenizer, course.cfg.add_tokens).encode(said), strict=True):
        request = asked[IN_JAPANESE if passages.is_japanese(text) else REQUEST]
        if len(row := np.array([*request, *ids, end])) <= course.cfg.seq_len:
            rows.append((row, np.arange(1, len(row)) >= len(request)))
    return ListedRows(rows)

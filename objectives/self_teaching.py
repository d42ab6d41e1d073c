"""--teacher self: context distillation. The teacher is the starting model, with a context that the student lacks.

That is a system prompt, or the passage that a question was written about. The teacher writes replies with the context
in front of it and scores them, all before the first step. The student learns those odds from the bare prompt.
"""

import math

import numpy as np

from config import ModelSpec
from data import steps_per_epoch
from modeling.drawing import Drawing
from modeling.sampling import Request
from objective import Course, OtherModel, Runner, in_parts, rows_of_the_run
from objectives.distillation import Distillation, fingerprint_of
from planning.records import RowProfile
from system import console
from tokenizing import cache
from tokenizing.rows import ListedRows, Prompt, Row, Rows, StepRows, prompt_of
from tokenizing.tokens import short_hash

AT_ONCE = 64  # prompts whose replies are cached together, and so the most that a kill can cost


class SelfTeaching(Distillation):
    scores_text = False

    def other_models(self, on_card: bool) -> list[tuple[ModelSpec, object]]:
        return []

    def row_profile(self, profile: RowProfile) -> RowProfile:
        return profile.with_replies(2, self.cfg.reply_tokens, self.cfg, in_the_step=False)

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
        for some in in_parts(prompts, AT_ONCE, "teacher", "writing replies", "prompt"):
            requests = [
                Request(ids.tolist(), min(cfg.reply_tokens, cfg.seq_len + 1 - len(ids)), (cfg.seed, short_hash(ids), n))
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

    def rows_for(self, rows: Rows, numbers: list[int], epoch: int) -> StepRows:
        """Each epoch takes the next of the teacher's replies, and the data's own if it has one."""
        made = []
        for prompt in (prompt_of(rows, number) for number in numbers):
            written = self.written[short_hash(prompt.teachers)]
            for reply in (each for each in (written[epoch % len(written)], prompt.reply) if each is not None):
                made.append(prompt.with_reply(reply))
                self.keys[short_hash(*made[-1])] = short_hash(*prompt.with_reply(reply, for_the_teacher=True))
        return StepRows(made)

    def make_rows(self, step: int, numbers: list[int], course: Course, runner: Runner) -> StepRows:
        return self.rows_for(course.train, numbers, (step - 1) // self.epoch)

    def validate(self, rows: Rows, course: Course, runner: Runner) -> float:
        return runner.run(self.loader(runner.loader), self.rows_for(rows, list(range(len(rows))), epoch=0))

    def key_of(self, row: Row) -> int:
        return self.keys[short_hash(*row)]

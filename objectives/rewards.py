"""--reward: reinforcement learning from checks of the model's own replies. It is GRPO with one update for each batch.

    a reply's advantage = its reward - the mean reward of the replies to the same prompt
    a step's loss = the mean, over all the tokens of its replies, of advantage * cross-entropy

The replies come from the very weights that are updated, so there is no ratio to clip and no reference model.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from config import Config
from control import Ranks
from data import MicroBatch
from errors import Stopped
from modeling.drawing import Drawing
from modeling.head import Head
from objective import Course, Objective, Runner
from objectives.judge import Judge, Reply, RewardFailed
from planning.records import RowProfile
from run_files import rewarded
from run_files.measures import REWARD
from running.samples import short
from system import console
from tokenizing.row_records import short_hash
from tokenizing.rows import Row, Rows, StepRows, prompt_of

HELD_OUT_REPLIES = 128  # about so many give the held-out reward, with at least one for each prompt
PATIENCE = 20  # steps in a row that can teach nothing
NEARLY_ALL = 0.9
SHOW_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Rewarded(MicroBatch):
    advantages: Tensor  # for each target, that of its reply


class Rewards(Objective[Rewarded]):
    name = "rewards"
    lets_rows_share = True  # so a prompt is computed once for all its replies
    scores_text, measure = False, REWARD
    logit_copies, low_enough = 0, -math.inf

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.lr_factor = 0.3 if cfg.lora else 0.1
        self.held_out: dict[str, float] = {}
        self.flat_steps = self.cut_steps = 0
        self.has_learnt, self.shown = False, -math.inf

    def sample(
        self, rows: Rows, numbers: list[int], step: int, each: int, course: Course, runner: Runner
    ) -> list[Reply]:
        """Write so many replies to each of these prompts, and reward them. Held-out prompts are asked as in step 0."""
        prompts, requests = [], []
        for place, number in enumerate(numbers):
            prompt = prompt_of(rows, number)
            prompts += [(place, prompt)] * each
            requests += [course.request(prompt.ids, key=(self.cfg.seed, step, place, n)) for n in range(each)]
        assert runner.replies
        written = runner.replies(requests, Drawing(temperature=1.0))
        try:
            return self.judge.rewarded([(*asked, reply) for asked, reply in zip(prompts, written, strict=True)], step)
        except RewardFailed as error:
            self.give_up(str(error))

    def make_rows(self, step: int, numbers: list[int], course: Course, runner: Runner) -> StepRows:
        self.stop_if_stuck()
        replies = self.sample(course.train, numbers, step, self.cfg.replies, course, runner)
        self.advantages: dict[int, float] = defaultdict(float)
        rows: dict[int, Row] = {}
        for _, alike in groupby(replies, lambda reply: reply.group):
            group = [(reply, reply.reward) for reply in alike if reply.reward is not None]
            if len({reward for _, reward in group}) > 1:  # else all its advantages are 0, and it needs no backward
                mean = fmean(reward for _, reward in group)
                for reply, reward in group:
                    key = short_hash(*(row := reply.prompt.with_reply(reply.tokens)))
                    rows[key] = row  # a reply that was written twice is computed once
                    self.advantages[key] += reward - mean
        self.metrics = self.judge.means(replies)
        self.show(replies, step, course)
        return StepRows(list(rows.values()), counted=sum(len(reply.tokens) for reply in replies))

    def annotate(self, micro: MicroBatch, rows: list[Row]) -> MicroBatch:
        by_row = np.array([self.advantages[short_hash(*row)] for row in rows], dtype=np.float32)
        by_target = torch.from_numpy(by_row.repeat([wanted.sum() for _, wanted in rows]))
        return Rewarded(**vars(replace(micro, loss=self.loss)), advantages=by_target)

    def loss(self, micro: Rewarded, head: Head) -> Tensor:
        return (micro.advantages * head.cross_entropies(micro.targets)).sum()

    def step_metrics(self, ranks: Ranks) -> dict[str, float]:
        self.has_learnt |= bool(self.advantages)
        self.flat_steps = 0 if self.advantages else self.flat_steps + 1
        self.cut_steps = self.cut_steps + 1 if self.metrics["cut_off"] >= NEARLY_ALL else 0
        if self.has_nothing_left:
            console.row(
                "reward", f"no prompt's replies have differed for {PATIENCE} steps, so there is no more to learn"
            )
        return self.metrics

    def validate(self, rows: Rows, course: Course, runner: Runner) -> float:
        """The random numbers are the same at each evaluation, so that only the weights change the reward."""
        replies = self.sample(rows, list(range(len(rows))), 0, self.held_out_replies(rows), course, runner)
        self.held_out = {f"val_{name}": value for name, value in self.judge.means(replies).items()}
        return 0 - self.held_out["val_reward"]

    def held_out_replies(self, rows: Rows) -> int:
        return min(self.cfg.replies, max(1, HELD_OUT_REPLIES // max(1, len(rows))))

    def val_cost(self, rows: Rows) -> float:
        return self.held_out_replies(rows) / self.cfg.replies

    def facts(self) -> dict[str, float]:
        return self.held_out

    # The rest is for the planner, the screen, and a run that can learn no more.

    def row_profile(self, profile: RowProfile) -> RowProfile:
        return profile.with_replies(self.cfg.replies, self.cfg.reply_tokens, self.cfg, in_the_step=True)

    def describe_batch(self, width: str) -> str:
        cfg, plural = self.cfg, console.plural
        longest = plural(min(cfg.reply_tokens, cfg.seq_len), "token")
        return f"{plural(cfg.batch_size, 'prompt')}, each with {cfg.replies} replies of up to {longest}"

    def check(self, course: Course) -> None:
        self.judge = Judge(course)
        console.row("reward", " + ".join(self.judge.names))

    def before_first_step(self, course: Course, runner: Runner) -> None:
        if not (course.done or self.cfg.eval_only):  # a broken reward should not have to wait for a whole step
            self.show_extremes("trial", self.judge.records(self.sample(course.train, [0], 0, 4, course, runner), 0))

    def show(self, replies: list[Reply], step: int, course: Course) -> None:
        if course.ranks.rank == 0:
            rewarded.write(self.cfg.folder, records := self.judge.records(replies, step))
            if time.monotonic() > self.shown + SHOW_SECONDS or step == self.cfg.last_step:
                self.show_extremes("prompt", records)

    def show_extremes(self, label: str, records: list[dict[str, object]]) -> None:
        self.shown = time.monotonic()
        for best, worst in rewarded.extremes(records)[:1]:
            console.row(label, short(best["prompt"]))
            for name, row in (("best", best), ("worst", worst)):
                console.row(name, f"({rewarded.in_words(row)}) {short(row['reply'])}")

    def stop_if_stuck(self) -> None:
        cfg = self.cfg
        if self.cut_steps >= PATIENCE:
            is_short = self.metrics["reply_tokens"] < NEARLY_ALL * cfg.reply_tokens
            limit = f"--seq-len {cfg.seq_len}" if is_short else f"--reply-tokens {cfg.reply_tokens}"
            self.give_up(
                f"for {PATIENCE} steps, nearly all replies were cut off at {limit}, so the model does not learn to "
                "end them; raise it, or ask for short answers in the prompts"
            )
        if self.has_nothing_left:
            raise Stopped
        if self.flat_steps >= PATIENCE and not self.has_learnt:
            self.give_up(
                f"for {PATIENCE} steps, no prompt's replies have differed in reward "
                f"(mean {self.metrics['reward']:.4g}), so nothing can be learnt; read {cfg.folder / rewarded.REPLIES}, "
                "and give a reward for partly right replies, more --replies, or easier prompts"
            )

    @property
    def has_nothing_left(self) -> bool:
        return self.has_learnt and self.flat_steps >= PATIENCE and not self.cfg.finds_its_length  # which ends by itself

    def state(self) -> dict[str, Tensor]:
        """A run that has learnt nothing yet gets its patience back, since the user has probably changed something."""
        return {"flat_steps": torch.tensor([self.flat_steps])} if self.has_learnt else {}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        self.has_learnt, self.flat_steps = bool(tensors), int(tensors.get("flat_steps", 0))

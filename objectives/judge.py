"""Gives replies their rewards. One rank does it for all, so the rewards do not depend on the number of ranks.

That is the first rank whose own user has named the files. Their functions run in another process, which can be ended
if it hangs, and in which they may use signals and seeds as they like.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from errors import Stopped, UserError
from flags.arguments import ON_PC_0
from modeling.sampling import Request
from objective import Course
from objectives.built_in_rewards import BUILT_IN, check_answer
from run_files.talking import ReplyReader, text_of
from running.samples import short
from tokenizing.rows import Prompt, prompt_of

ANSWER_SECONDS = 10  # for a function to say where it hangs, and for one reply in the search for the one at fault
Scores = list[float | None]  # None where a reward does not apply


class RewardFailed(Exception):
    pass


@dataclass(frozen=True)
class Reply:
    group: int  # the same for all the replies to one prompt
    prompt: Prompt
    tokens: list[int]
    scores: Scores  # by reward

    @property
    def reward(self) -> float | None:
        given = [score for score in self.scores if score is not None]
        return sum(given) if given else None


class Judge:
    """All ranks make the same calls."""

    def __init__(self, course: Course) -> None:
        self.cfg, self.peers, self.tokenizer = course.cfg, course.ranks.peers, course.tokenizer
        self.ends = course.reply_ends
        self.reader = ReplyReader(course.tokenizer, self.ends, is_chat=True)
        named = self.peers.gather(ON_PC_0 not in self.cfg.reward and list(map(_name, self.cfg.reward)))
        if not any(named):
            raise UserError("PC 0 has the reward's file, and is away; wait for it, or give this PC a copy as --reward")
        self.rank, names = next((rank, names) for rank, names in enumerate(named) if names)
        self.names = [f"{name}_{n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]
        self.functions: dict[str, _Function] = {}
        self._agreed(lambda: self._get_ready(course), UserError)

    def _get_ready(self, course: Course) -> None:
        for rows in (course.train, course.val) if BUILT_IN.keys() & self.cfg.reward else ():
            for prompt in (prompt_of(rows, number) for number in range(len(rows))):
                if lack := next(filter(None, (check_answer(name, prompt.answer) for name in self.cfg.reward)), None):
                    raise RewardFailed(f"the prompt {short(_question(prompt))!r} has {lack}")
        files = [name for name in self.cfg.reward if name not in BUILT_IN]
        self.functions = {name: _Function(name, self.peers.stop, self.cfg.timeout) for name in files}

    def _agreed(self, work: Any, failure: type[Exception]) -> Any:
        """Do the work on the one rank. All get its result, or raise together."""
        told: dict[str, Any] = {}  # it stays empty if the run is being stopped
        try:
            with suppress(Stopped):
                told["result"] = work() if self.peers.rank == self.rank else None
        except RewardFailed as error:
            told["error"] = str(error)
        if "error" in (told := self.peers.gather(told)[self.rank]):
            raise failure(told["error"])
        if not told:
            raise Stopped
        return told["result"]

    def rewarded(self, written: list[tuple[int, Prompt, list[int]]], step: int) -> list[Reply]:
        replies = [Reply(*each, scores=[]) for each in written]
        by_reward = self._agreed(lambda: [self._scores(name, replies, step) for name in self.cfg.reward], RewardFailed)
        return [replace(reply, scores=list(own)) for reply, *own in zip(replies, *by_reward, strict=True)]

    def _scores(self, name: str, replies: list[Reply], step: int) -> Scores:
        if name in BUILT_IN:  # they do not read the reasoning
            said = (self.reader.fields(Request(each.prompt.ids.tolist(), 0), each.tokens) for each in replies)
            return [BUILT_IN[name](own["answer"], each.prompt.answer) for own, each in zip(said, replies, strict=True)]
        function = self.functions[name]
        try:
            return function.call(self._as_trl_has_them(replies, step), self.cfg.timeout)
        except RewardFailed as error:
            deadline = time.monotonic() + 3 * ANSWER_SECONDS  # the run is not saved yet
            for reply in takewhile(lambda _: function.is_alive() and time.monotonic() < deadline, replies):
                try:
                    function.call(self._as_trl_has_them([reply], step), min(self.cfg.timeout, ANSWER_SECONDS))
                except RewardFailed:
                    raise RewardFailed(f"{error}, on the reply {short(self._text(reply))!r}; repair it") from None
            raise RewardFailed(f"{error}, on replies such as {short(self._text(replies[0]))!r}; repair it") from None

    def _as_trl_has_them(self, replies: list[Reply], step: int) -> dict[str, Any]:
        names = dict.fromkeys(name for reply in replies for name in reply.prompt.columns)
        given: dict[str, Any] = {name: [reply.prompt.columns.get(name) for reply in replies] for name in names}
        given["prompts"] = given.pop("prompt")
        given["completions"] = [
            self._text(reply) if isinstance(prompt, str) else [{"role": "assistant", "content": self._text(reply)}]
            for prompt, reply in zip(given["prompts"], replies, strict=True)
        ]
        given["completion_ids"] = [reply.tokens for reply in replies]
        return given | {"trainer_state": {"global_step": max(0, step - 1), "max_steps": self.cfg.max_steps}}

    def _text(self, reply: Reply) -> str:
        return text_of(self.tokenizer, self.ends, reply.tokens)

    def is_cut_off(self, reply: Reply) -> bool:
        return reply.tokens[-1] not in self.ends

    def means(self, replies: list[Reply]) -> dict[str, float]:
        """The figures for the log. A reward's mean is over the replies that it applies to."""
        columns: dict[str, Scores] = {"reward": [reply.reward for reply in replies]}
        if self.names[1:]:
            columns |= {f"reward/{name}": [reply.scores[n] for reply in replies] for n, name in enumerate(self.names)}
        columns["reply_tokens"] = [len(reply.tokens) for reply in replies]
        columns["cut_off"] = [self.is_cut_off(reply) for reply in replies]
        return {name: fmean([x for x in values if x is not None] or [0]) for name, values in columns.items()}

    def records(self, replies: list[Reply], step: int) -> list[dict[str, Any]]:
        return [
            {"step": step, "number": each.group, "prompt": _question(each.prompt), "reply": self._text(each)}
            | {"reward": each.reward, "cut_off": self.is_cut_off(each)}
            for each in replies
        ]


def _name(reward: str) -> str:
    path, _, function = reward.rpartition(".py")
    return function.removeprefix(":") or Path(path).name if path else reward


def _question(prompt: Prompt) -> str:
    asked = prompt.columns["prompt"]
    return str(asked if isinstance(asked, str) else asked[-1]["content"])


class _Function:
    """A user's function, in a process of its own that runs reward_process.py."""

    def __init__(self, name: str, stop: Any, seconds: float) -> None:
        self.name, self.stop = name, stop
        alone = {key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
        command = [sys.executable, str(Path(__file__).with_name("reward_process.py")), name]
        # In a session of its own, it does not get the terminal's Ctrl-C.
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=alone, start_new_session=True)
        weakref.finalize(self, self.process.kill)
        try:
            self._answer(seconds)
        except RewardFailed as error:
            raise RewardFailed(f"{error}; repair it") from None

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def call(self, given: dict[str, Any], seconds: float) -> Scores:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(given).encode() + b"\n")
            self.process.stdin.flush()
        return list(self._answer(seconds))

    def _answer(self, seconds: float) -> Any:
        assert self.process.stdout
        if not (in_time := self._has_answered(seconds)):
            self.process.send_signal(signal.SIGINT)  # it then tells the line that it is in
        line = self.process.stdout.readline() if in_time or self._has_answered(ANSWER_SECONDS) else b""
        if not line:
            self.process.kill()
            what = f"ended with status {self.process.wait()}" if in_time else f"took over --timeout {seconds:g} s"
            raise RewardFailed(f"the reward {self.name} {what}")
        if "error" in (answer := json.loads(line)):
            raise RewardFailed(
                answer["error"].replace("KeyboardInterrupt", f"no result within --timeout {seconds:g} s")
            )
        return answer["scores"]

    def _has_answered(self, seconds: float) -> bool:
        assert self.process.stdout
        deadline = time.monotonic() + seconds
        while not select.select([self.process.stdout], [], [], 0.2)[0]:
            if self.stop.is_set():
                self.process.kill()
                raise Stopped
            if time.monotonic() > deadline:
                return False
        return True

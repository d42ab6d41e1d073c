"""The model's own answers as it trains: samples.jsonl, and a line on the screen."""

import time
from contextlib import suppress
from functools import partial

from errors import Stopped, first_line
from job import Job
from model import LanguageModel
from reading.sources import SAMPLES
from running import prompts, report
from running.greedy import Decoder
from strategy import Strategy
from system import console

SHARE_OF_TIME, FREE_SECONDS = 0.1, 60  # samples may take the larger of the two
SHOWN = 160  # characters of a prompt or an answer, on the screen


class Samples:
    """Takes samples. All ranks make the same calls; rank 0 writes them, and answers alone unless the model is split."""

    def __init__(self, job: Job, strategy: Strategy, model: LanguageModel) -> None:
        self.job, self.peers, self.path = job, job.ranks.peers, job.cfg.folder / SAMPLES
        self.began, self.spent, self.latest_cost = time.monotonic(), 0.0, 0.0
        self.taken_at: int | None = None
        forward = partial(strategy.forward, job, model) if strategy.forward else model
        self.prompts = prompts.choose(job) if strategy.forward or job.technique.whole_model else []
        self.decoder = Decoder(job, model, forward)

    def open(self, step: int) -> None:
        """Drop the answers from after the checkpoint, since those steps will run again."""
        if not self.peers.from_rank_0(lambda: self._cut_back(step)):
            self.prompts = []

    def _cut_back(self, step: int) -> bool:
        rows = report.read_samples(self.path.parent)
        if self.path.exists() and self.path.stat().st_size and not rows:
            console.warn(f"{self.path} was not written by a run, so this one takes no samples; rename it")
            return False
        if not (kept := [row for row in rows if row["step"] <= step > 0]):
            self.path.unlink(missing_ok=True)
        elif kept != rows:
            self._write(kept)
        return True

    def _write(self, rows: list[report.Row]) -> None:
        report.write_rows(self.path, rows, ensure_ascii=False)

    def answers(self) -> list[str] | None:
        """The model's answers to the prompts, on rank 0. None if there are none, or if the run is being stopped."""
        if not self.prompts or (self.job.technique.whole_model and self.job.ranks.rank):
            return None
        try:
            with suppress(Stopped):  # the loop sees the same request at its next step
                return self.decoder.answer(self.prompts)
        except Exception as error:  # a model of the user's own may fail in any way, and that must not cost the run
            if not self.job.technique.whole_model:
                raise
            console.warn(f"the model could not be sampled ({first_line(error)}); --samples 0 turns this off")
        return None

    def take_if_cheap(self, step: int) -> None:
        """Take samples, unless these and the ones at the end would take more than their share of the run's time."""
        allowed = max(FREE_SECONDS, SHARE_OF_TIME * (time.monotonic() - self.began))
        if self.prompts and self.peers.from_rank_0(lambda: self.spent + 2 * self.latest_cost <= allowed):
            self.take(step)

    def take(self, step: int) -> None:
        if not self.prompts or step == self.taken_at:
            return
        self.taken_at, started = step, time.monotonic()
        if (answers := self.answers()) and self.job.ranks.rank == 0:
            earlier = [row for row in report.read_samples(self.path.parent) if row["step"] != step]
            self._write(earlier + self._as_rows(step, answers))
            console.row("sample", f"{_short(self.prompts[0].text)} -> {_short(answers[0])}")
        self.peers.gather()
        self.latest_cost = time.monotonic() - started
        self.spent += self.latest_cost

    def _as_rows(self, step: int, answers: list[str]) -> list[report.Row]:
        return [
            {"step": step, "number": number, "prompt": prompt.text, "answer": answer, "expected": prompt.expected}
            for number, (prompt, answer) in enumerate(zip(self.prompts, answers, strict=True))
        ]

    def show_before_and_after(self) -> None:
        rows = report.read_samples(self.path.parent) if self.job.ranks.rank == 0 else []
        for prompt in self.prompts[:2]:
            its = [row for row in rows if row["prompt"] == prompt.text]
            if its and its[0]["step"] < its[-1]["step"]:
                console.row("prompt", _short(prompt.text))
                console.row("before" if its[0]["step"] == 0 else f"step {its[0]['step']}", _short(its[0]["answer"]))
                console.row("after", _short(its[-1]["answer"]))


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN else line[: SHOWN - 3] + "..."

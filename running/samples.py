"""The model's own answers as it trains: samples.jsonl, a line on the screen, and exact matches under --eval-only."""

import json
import time
from contextlib import suppress
from functools import partial
from typing import Any

from errors import Stopped, first_line
from job import Job
from model import LanguageModel
from reading.sources import SAMPLES
from running import prompts, report
from running.greedy import Decoder
from strategy import Strategy
from system import console, storage

SHARE_OF_TIME, FREE_SECONDS = 0.1, 60  # samples may take the larger of the two
SHOWN = 160  # characters of a prompt or an answer, on the screen


class Samples:
    """Every rank has one, and all make the same calls. Only rank 0 writes, and answers alone if it has the model."""

    def __init__(self, job: Job, strategy: Strategy, model: LanguageModel) -> None:
        """It is made before any checkpoint is loaded, so --eval-only asks the base model here."""
        self.job, self.peers, self.path = job, job.ranks.peers, job.cfg.folder / SAMPLES
        self.began, self.spent, self.latest_cost = time.monotonic(), 0.0, 0.0
        self.taken_at: int | None = None
        forward = partial(strategy.forward, job, model) if strategy.forward else model
        self.prompts = prompts.choose(job) if strategy.forward or job.technique.whole_model else []
        self.decoder = Decoder(job, model, forward)
        self.of_the_base = self._answers() if job.cfg.eval_only and job.saved else None

    def open(self, step: int) -> None:
        """Drop the answers from after the checkpoint, since those steps will run again."""
        if not self.peers.from_rank_0(lambda: self._cut_back(step)):
            self.prompts = []

    def _cut_back(self, step: int) -> bool:
        rows = self._rows()
        if self.path.exists() and self.path.stat().st_size and not rows:
            console.warn(f"{self.path} was not written by a run, so this one takes no samples; rename it")
            return False
        if not (kept := [row for row in rows if row["step"] <= step > 0]):
            self.path.unlink(missing_ok=True)
        elif kept != rows:
            self._write(kept)
        return True

    def _rows(self) -> list[report.Row]:
        wanted = {"step": int, "number": int, "prompt": str, "answer": str}
        rows = (row for row in report.read_rows(self.path) if isinstance(row, dict))
        return [row for row in rows if all(isinstance(row.get(key), kind) for key, kind in wanted.items())]

    def _write(self, rows: list[report.Row]) -> None:
        storage.write_text(self.path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    def _answers(self) -> list[str] | None:
        """Rank 0's copy of the answers, unless there are none or the run is being stopped."""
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
        """Take samples if that, and the ones at the end, would still leave them their share of the time."""
        allowed = max(FREE_SECONDS, SHARE_OF_TIME * (time.monotonic() - self.began))
        if self.prompts and self.peers.from_rank_0(lambda: self.spent + 2 * self.latest_cost <= allowed):
            self.take(step)

    def take(self, step: int) -> None:
        if not self.prompts or step == self.taken_at:
            return
        self.taken_at, started = step, time.monotonic()
        if (answers := self._answers()) and self.job.ranks.rank == 0:
            self._write([*(row for row in self._rows() if row["step"] != step), *self._as_rows(step, answers)])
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
        rows = self._rows() if self.job.ranks.rank == 0 else []
        for prompt in self.prompts[:2]:
            its = [row for row in rows if row["prompt"] == prompt.text]
            if its and its[0]["step"] < its[-1]["step"]:
                console.row("prompt", _short(prompt.text))
                console.row("before" if its[0]["step"] == 0 else f"step {its[0]['step']}", _short(its[0]["answer"]))
                console.row("after", _short(its[-1]["answer"]))

    def score(self) -> dict[str, Any]:
        """For --eval-only: print the answers that the data has no reply for, and count those that equal its reply."""
        answers, found = self._answers(), {}
        if answers and self.prompts[0].expected is None:
            for number, prompt in enumerate(self.prompts):
                console.row("prompt", prompt.text)
                if self.of_the_base:
                    console.row("base", self.of_the_base[number])
                console.row("answer", answers[number])
        elif answers:
            found = {"prompts": len(answers), "exact_matches": self._matches(answers)}
            line = f"exact matches: {console.share(found['exact_matches'], len(answers))}"
            if self.of_the_base:
                found["base_exact_matches"] = self._matches(self.of_the_base)
                line += f"; the base model: {console.share(found['base_exact_matches'], len(answers))}"
            console.row("answers", line)
        return dict(self.peers.from_rank_0(lambda: found)) if self.prompts else {}

    def _matches(self, answers: list[str]) -> int:
        expected = [(prompt.expected or "").strip() for prompt in self.prompts]
        return sum(answer.strip() == reply for answer, reply in zip(answers, expected, strict=True))


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN else line[: SHOWN - 3] + "..."

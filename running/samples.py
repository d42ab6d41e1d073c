"""The model's own answers as it trains, to the lines of --prompts or to the beginnings of held-out rows."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from config import Config
from errors import Stopped, UserError, first_line
from job import Job
from model import LanguageModel
from reading import decoding
from reading.fields import Chat
from reading.sources import SAMPLES
from run_files import metrics_log
from running.greedy import Decoder, Prompt
from strategy import Strategy
from system import console
from tokenizing import template
from tokenizing.dialect import Dialect
from tokenizing.mixture import MixedRows
from tokenizing.prompting import prompt_for
from tokenizing.rows import ChatRows, Rows

SHARE_OF_TIME, FREE_SECONDS = 0.1, 60  # samples may take the larger of the two
SHOWN = 160  # characters of a prompt or an answer, on the screen
USUAL_COUNT = 4
ANSWER_TOKENS, OPENING_TOKENS = 64, 32  # the second is what the model is given of a held-out text


def read_prompts(cfg: Config) -> list[str]:
    """The lines of --prompts."""
    path = Path(cfg.prompts or "").expanduser()
    if not path.is_file():
        raise UserError(f"--prompts {cfg.prompts} is not a file; name a text file with one prompt on each line")
    text = decoding.read_text(path, cfg.encoding)
    if not (lines := [line.strip() for line in text.removeprefix("\ufeff").split("\n") if line.strip()]):
        raise UserError(f"--prompts {path} is empty; write one prompt on each line")
    return lines


def choose_prompts(job: Job) -> list[Prompt]:
    """The prompts that the model will answer. All ranks call it, and get the same."""
    cfg = job.cfg
    most = cfg.samples if isinstance(cfg.samples, int) else None
    if most == 0:
        return []
    if (lines := job.ranks.peers.from_rank_0(lambda: cfg.prompts and read_prompts(cfg)[:most])) is not None:
        return [prompt for line in lines if (prompt := _from_line(job, line))]
    if job.technique.secret_data or job.technique.own_data:  # its documents are not to be copied anywhere
        if cfg.samples:
            console.warn("a private or federated run takes no samples from its data; give --prompts")
        return []
    if cfg.samples is None:
        most = USUAL_COUNT if cfg.data else 0  # the demo has a prompt of its own
    elif not len(job.val):
        console.warn("--samples needs held-out data; give --prompts, --val-data or a --val-fraction above 0")
    usable = np.flatnonzero(job.val.targets)
    spread = np.linspace(0, len(usable) - 1, len(usable[:most])).round().astype(int)  # over all sources of a mix
    return [_from_row(job, job.val, int(number)) for number in usable[spread]]


def _from_line(job: Job, line: str) -> Prompt | None:
    """A line of --prompts, laid out as generate.py would. None if the model cannot take it."""
    tokenizer = job.tokenizer
    start, text = ([], _asking(tokenizer, line)) if tokenizer.chat_template else (template.opening(tokenizer), line)
    ids = start + tokenizer.encode(text, add_special_tokens=False)
    if not 0 < len(ids) < job.cfg.seq_len or max(ids) >= job.architecture.get_text_config().vocab_size:
        console.warn(f"this prompt is left out, as it fills --seq-len or has tokens that the model lacks: {line[:60]}")
        return None
    return Prompt(line, ids, min(ANSWER_TOKENS, job.cfg.seq_len - len(ids)))


def _from_row(job: Job, rows: Rows, number: int) -> Prompt:
    """A conversation up to its first reply, or the start of a text."""
    if isinstance(rows, MixedRows):
        rows, number = rows.find(number)
    (ids, wanted), tokenizer = rows[number], job.tokenizer
    if isinstance(rows, ChatRows):
        cut = 1 + int(wanted.argmax())
        end = cut + int(np.append(wanted[cut - 1 :], False).argmin())
        text, limit = _last_question(tokenizer, ids[:cut].tolist()), max(ANSWER_TOKENS, end - cut)
    else:
        cut = min(OPENING_TOKENS, len(ids) // 2)
        end = cut + ANSWER_TOKENS
        text, limit = tokenizer.decode(ids[:cut].tolist(), skip_special_tokens=True), ANSWER_TOKENS
    reply = [token for token in ids[cut:end].tolist() if token not in job.end_ids]
    expected = tokenizer.decode(reply, skip_special_tokens=True)
    return Prompt(text, ids[:cut].tolist(), min(limit, job.cfg.seq_len + 1 - cut), expected)


def _asking(tokenizer: Any, question: str) -> str:
    return prompt_for(Dialect(tokenizer), Chat([{"role": "user", "content": question}]))


def _last_question(tokenizer: Any, ids: list[int]) -> str:
    """The user's last message, found by what the template writes around one. Failing that, the whole prompt."""
    text: str = tokenizer.decode(ids)
    with suppress(TemplateError):  # a template may insist on a system prompt
        before, _, after = _asking(tokenizer, "qzjx").partition("qzjx")
        # The data may have another system prompt than the template's own, so only the end of `before` need match.
        opener = next((before[start:] for start in range(len(before)) if before[start:] in text), "")
        if opener.strip() and text.endswith(after):
            return text.removesuffix(after).rpartition(opener)[2]
    return str(tokenizer.decode(ids, skip_special_tokens=True))


class Samples:
    """Takes samples. All ranks make the same calls; rank 0 writes them, and answers alone unless the model is split."""

    def __init__(self, job: Job, strategy: Strategy, model: LanguageModel) -> None:
        self.job, self.peers, self.path = job, job.ranks.peers, job.cfg.folder / SAMPLES
        self.began, self.spent, self.latest_cost = time.monotonic(), 0.0, 0.0
        self.taken_at: int | None = None
        forward = partial(strategy.forward, job, model) if strategy.forward else model
        self.prompts = choose_prompts(job) if strategy.forward or job.technique.whole_model else []
        self.decoder = Decoder(job, model, forward)

    def open(self, step: int) -> None:
        """Drop the answers from after the checkpoint, since those steps will run again."""
        if not self.peers.from_rank_0(lambda: self._cut_back(step)):
            self.prompts = []

    def _cut_back(self, step: int) -> bool:
        rows = metrics_log.read_samples(self.path.parent)
        if self.path.exists() and self.path.stat().st_size and not rows:
            console.warn(f"{self.path} was not written by a run, so this one takes no samples; rename it")
            return False
        if not (kept := [row for row in rows if row["step"] <= step > 0]):
            self.path.unlink(missing_ok=True)
        elif kept != rows:
            self._write(kept)
        return True

    def _write(self, rows: list[metrics_log.Row]) -> None:
        metrics_log.write_rows(self.path, rows, ensure_ascii=False)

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
            earlier = [row for row in metrics_log.read_samples(self.path.parent) if row["step"] != step]
            self._write(earlier + self._as_rows(step, answers))
            console.row("sample", f"{_short(self.prompts[0].text)} -> {_short(answers[0])}")
        self.peers.gather()
        self.latest_cost = time.monotonic() - started
        self.spent += self.latest_cost

    def _as_rows(self, step: int, answers: list[str]) -> list[metrics_log.Row]:
        return [
            {"step": step, "number": number, "prompt": prompt.text, "answer": answer, "expected": prompt.expected}
            for number, (prompt, answer) in enumerate(zip(self.prompts, answers, strict=True))
        ]

    def show_before_and_after(self) -> None:
        rows = metrics_log.read_samples(self.path.parent) if self.job.ranks.rank == 0 else []
        for prompt in self.prompts[:2]:
            its = [row for row in rows if row["prompt"] == prompt.text]
            if its and its[0]["step"] < its[-1]["step"]:
                console.row("prompt", _short(prompt.text))
                console.row("before" if its[0]["step"] == 0 else f"step {its[0]['step']}", _short(its[0]["answer"]))
                console.row("after", _short(its[-1]["answer"]))


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN else line[: SHOWN - 3] + "..."

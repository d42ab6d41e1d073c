"""The model's own answers as it trains: samples, and its score on held-out rows that have one right answer."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
from jinja2 import TemplateError

from errors import Stopped, UserError
from job import Job
from model import LanguageModel
from modeling import architecture
from modeling.sampling import Request
from reading.fields import Chat
from reading.prompts import read_prompts
from reading.sources import HELD_OUT_ANSWERS, REPORT, SAMPLES
from run_files import marking, metrics_log, talking
from run_files.metrics_log import Row
from running.answering import CannotSample, RunSampler
from strategy import Strategy
from system import console
from tokenizing import template
from tokenizing.dialect import Dialect
from tokenizing.prompting import prompt_for
from tokenizing.rows import ChatRows, PromptRows, Rows, find_row, first_reply

SHARE_OF_TIME, FREE_SECONDS = 0.1, 10  # the samples between the first and the last may take the larger of the two
SHARE_FOR_ONE = 0.25  # for the first of those, so that even a short run on a slow PC shows some
SHOWN = 160  # characters of a prompt or an answer, on the screen
USUAL_COUNT, MOST_SCORED = 4, 200  # held-out rows, for samples and for the score that a run takes unasked
LOOKED_AT = 500  # training rows, whose replies tell whether the data has labels or JSON
ANSWER_TOKENS, OPENING_TOKENS = 64, 32  # the second is what the model is given of a held-out text
DEMO_PROMPT = 'The "for" statement is used to'


@dataclass(frozen=True)
class Prompt:
    text: str  # as people read it, without the chat template
    request: Request
    expected: list[int] | None = None  # how the data goes on
    is_chat: bool = False


def choose_prompts(job: Job) -> list[Prompt]:
    """The prompts that the model will answer. All ranks call it, and get the same."""
    cfg = job.cfg
    most = cfg.samples if isinstance(cfg.samples, int) else None
    if most == 0:
        return []
    if lines := job.ranks.peers.from_rank_0(lambda: cfg.prompts and read_prompts(cfg.prompts, cfg.encoding)[:most]):
        return [_from_line(job, line) for line in lines]
    goes_on = job.saved and cfg.last_step  # a score has no steps
    if (why := _why_no_rows(job)) and cfg.samples and not goes_on:
        raise UserError(why)  # but a run that an earlier release began with that flag goes on
    if cfg.samples is None:
        most = USUAL_COUNT if cfg.data else 0  # the demo has a prompt of its own
    return [] if why else _from_rows(job, job.val, most)


def some_replies(job: Job) -> list[str]:
    """The first replies of conversations from all over the training data, without their reasoning."""
    chats = [prompt for prompt in _from_rows(job, job.train, LOOKED_AT) if prompt.is_chat]
    reader = talking.ReplyReader(job.tokenizer, job.end_ids, is_chat=bool(chats))
    return [reader.fields(prompt.request, prompt.expected or [])["answer"] for prompt in chats]


def _why_no_rows(job: Job) -> str | None:
    if job.technique.hides_data:  # its documents are not to be copied anywhere
        return "a private or federated run takes no samples from its data; give --prompts, or drop --samples"
    if not len(job.val):
        return "--samples needs held-out data; give --prompts, --val-data or a --val-fraction above 0"
    return None


def _from_line(job: Job, line: str) -> Prompt:
    """A line of --prompts, laid out as generate.py would."""
    tokenizer, is_chat = job.tokenizer, bool(job.tokenizer.chat_template)
    start, text = ([], _asking(tokenizer, line)) if is_chat else (template.opening(tokenizer), line)
    ids = start + tokenizer.encode(text, add_special_tokens=False)
    if max(ids, default=0) >= job.architecture.get_text_config().vocab_size:
        raise UserError(f"the model lacks a token of this line of --prompts; take it out: {line[:60]}")
    room = job.cfg.seq_len - len(ids)
    if ids and room > 0:
        return Prompt(line, Request(ids, min(ANSWER_TOKENS, room)), is_chat=is_chat)
    return Prompt(line, talking.fitted(job.architecture, tokenizer, ids, ANSWER_TOKENS), is_chat=is_chat)


def _from_rows(job: Job, rows: Rows, most: int | None) -> list[Prompt]:
    usable = np.flatnonzero(rows.targets)
    spread = np.linspace(0, len(usable) - 1, len(usable[:most])).round().astype(int)  # over all sources of a mix
    return [_from_row(job, rows, int(number)) for number in usable[spread]]


def _from_row(job: Job, rows: Rows, number: int) -> Prompt:
    """A conversation up to its first reply, or the start of a text."""
    rows, number = find_row(rows, number)
    (ids, wanted), tokenizer = rows[number], job.tokenizer
    if is_chat := isinstance(rows, ChatRows):
        cut, end = first_reply(wanted)
        text, limit = _last_question(tokenizer, ids[:cut].tolist()), max(ANSWER_TOKENS, end - cut)
    else:
        cut = min(OPENING_TOKENS, len(ids) // 2)
        end = cut + ANSWER_TOKENS
        text, limit = tokenizer.decode(ids[:cut].tolist(), skip_special_tokens=True), ANSWER_TOKENS
    reply = [token for token in ids[cut:end].tolist() if token not in job.end_ids]
    # The longest conversation fills a row, and the model's own answer may be longer than the data's.
    room = (is_chat and architecture.context(job.architecture)) or job.cfg.seq_len
    request = Request(ids[:cut].tolist(), min(limit, room + 1 - cut))
    has_reply = not isinstance(rows, PromptRows) or rows.prompt(number).reply is not None
    return Prompt(text, request, reply if has_reply else None, is_chat and bool(tokenizer.chat_template))


@lru_cache(1)  # each row asks the same, to find its question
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
    """Takes samples and scores. All ranks make the same calls and share the answering, and rank 0 writes the files."""

    def __init__(self, job: Job, strategy: Strategy, model: LanguageModel) -> None:
        self.job, self.peers, self.path = job, job.ranks.peers, job.cfg.folder / SAMPLES
        self.began, self.spent, self.latest_cost = time.monotonic(), 0.0, 0.0
        self.taken_at: int | None = None
        self.can_sample = bool(strategy.forward or job.technique.whole_model)
        self.prompts = choose_prompts(job) if self.can_sample else []
        self.sampler = RunSampler(job, strategy, model)

    def open(self, step: int) -> None:
        """Drop the answers from after the checkpoint, since those steps will run again."""
        if not self.peers.from_rank_0(lambda: self._cut_back(step)):
            self.prompts = []

    def _cut_back(self, step: int) -> bool:
        if (score := self._held_out_score()) and score["step"] > step:
            self.path.with_name(HELD_OUT_ANSWERS).unlink()
        rows = metrics_log.read_samples(self.path.parent)
        if self.path.exists() and self.path.stat().st_size and not rows:
            console.warn(f"{self.path} was not written by a run, so this one takes no samples; rename it")
            return False
        if not (kept := [row for row in rows if row["step"] <= step > 0]):
            self.path.unlink(missing_ok=True)
        elif kept != rows:
            self._write(kept)
        return True

    def show_the_demos(self, label: str) -> None:
        job = self.job
        if job.technique.whole_model and not (job.cfg.data or job.ranks.rank or self.peers.stop.is_set()):
            console.row(label, repr(talking.sample(self.sampler.lm, job.tokenizer, DEMO_PROMPT)))

    def _write(self, rows: list[Row]) -> None:
        metrics_log.write_rows(self.path, rows, ensure_ascii=False)

    def replies(self, prompts: list[Prompt]) -> list[list[int]] | None:
        """The model's greedy replies. None if there are no prompts, or if the run is being stopped."""
        requests = [prompt.request for prompt in prompts]
        with suppress(Stopped), ExitStack() as stack:  # the loop sees the same request at its next step
            if len(prompts) <= USUAL_COUNT:
                return self.sampler.replies(requests) if prompts else None
            # The ranks end at about the same time, so this one's share stands for all of the prompts.
            mine, ended = len(self.sampler.share_of(requests)), 0
            advance = stack.enter_context(console.byte_progress("answering", len(prompts), "prompt"))

            def watch(number: int, tokens: list[int], has_ended: bool) -> None:
                nonlocal ended
                before, ended = ended, ended + has_ended
                advance(ended * len(prompts) // mine - before * len(prompts) // mine)

            return self.sampler.replies(requests, watch=watch)
        return None

    def _replies_in_training(self, prompts: list[Prompt]) -> list[list[int]] | None:
        try:
            return self.replies(prompts)
        except CannotSample as error:
            console.warn(f"the model could not be sampled ({error}); --samples 0 turns this off")
            return None

    def text(self, tokens: list[int]) -> str:
        return talking.text_of(self.job.tokenizer, self.sampler.ends, tokens)

    def take_if_cheap(self, step: int) -> None:
        """Take samples, unless those since the first would take more than their share of the run's time."""
        share = SHARE_OF_TIME if self.spent else SHARE_FOR_ONE
        allowed = max(FREE_SECONDS, share * (time.monotonic() - self.began))
        if self.prompts and self.peers.from_rank_0(
            lambda: step != self.taken_at and self.spent + self.latest_cost <= allowed
        ):
            self.take(step)
            self.spent += self.latest_cost

    def take(self, step: int) -> None:
        if not self.prompts or step == self.taken_at:
            return
        self.taken_at, started = step, time.monotonic()
        if (replies := self._replies_in_training(self.prompts)) and self.job.ranks.rank == 0:
            rows = [row for row in metrics_log.read_samples(self.path.parent) if row["step"] != step]
            for number, (prompt, reply) in enumerate(zip(self.prompts, replies, strict=True)):
                expected = None if prompt.expected is None else self.text(prompt.expected)
                row = {"step": step, "number": number, "prompt": prompt.text}
                rows.append(row | {"answer": self.text(reply), "expected": expected})
            self._write(rows)
            console.row("sample", f"{short(self.prompts[0].text)} -> {short(self.text(replies[0]))}")
        self.peers.gather()
        self.latest_cost = time.monotonic() - started

    @cached_property
    def _reader(self) -> Callable[[bool], talking.ReplyReader]:
        return cache(partial(talking.ReplyReader, self.job.tokenizer, self.sampler.ends))

    def _fields(self, prompt: Prompt, reply: list[int] | None, side: str = "") -> dict[str, str]:
        return self._reader(prompt.is_chat).fields(prompt.request, reply or [], side)

    def answers(self, prompts: list[Prompt]) -> list[str]:
        """The model's answers without their reasoning. There are none if it could not be sampled."""
        replies = self._replies_in_training(prompts) or []
        return [self._fields(prompt, reply)["answer"] for prompt, reply in zip(prompts, replies, strict=False)]

    def marked(
        self, step: int, prompts: list[Prompt], replies: list[list[int]], base_replies: list[list[int]] | None = None
    ) -> list[Row]:
        """A row for each answer, with the data's reply and its marks. Reasoning is kept, but is not marked."""
        rows = []
        for number, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            row: Row = {"step": step, "number": number, "prompt": prompt.text, **self._fields(prompt, reply)}
            if prompt.expected is not None:
                row["expected"] = self._fields(prompt, prompt.expected)["answer"]
                row |= marking.mark(row["answer"], row["expected"])
            rows.append(row | (self._fields(prompt, base_replies[number], "base_") if base_replies else {}))
        return rows

    def score_held_out(self, step: int) -> None:
        """If the replies are labels or JSON, mark the answers to held-out rows, and record them.

        All ranks call it, at a step at which the model has not learnt those rows. The run's last lines, its summary
        and its page take the score from that record.
        """
        job = self.job
        has_replies = not (job.objective.reads_pairs or job.objective.makes_rows)
        if not self.can_sample or job.cfg.samples == 0 or _why_no_rows(job) or not has_replies:
            return
        if not self.peers.from_rank_0(lambda: marking.have_one_right_answer(some_replies(job))):
            return
        prompts = _from_rows(job, job.val, None if job.cfg.samples == "all" else MOST_SCORED)
        prompts = [prompt for prompt in prompts if prompt.is_chat]
        if (replies := self._replies_in_training(prompts)) and job.ranks.rank == 0:
            rows = self.marked(step, prompts, replies)
            metrics_log.write_rows(self.path.with_name(HELD_OUT_ANSWERS), rows, ensure_ascii=False)

    def _held_out_score(self) -> Row | None:
        rows = marking.read_answers(self.path.with_name(HELD_OUT_ANSWERS)) if self.job.ranks.rank == 0 else []
        return {"step": rows[0]["step"], **marking.totals(rows)} if rows else None

    def facts(self) -> Row:
        """What summary.json says of the answers."""
        return {"held_out_score": score} if (score := self._held_out_score()) else {}

    def show_before_and_after(self) -> None:
        rows = metrics_log.read_samples(self.path.parent) if self.job.ranks.rank == 0 else []
        for prompt in self.prompts[:2]:
            its = [row for row in rows if row["prompt"] == prompt.text]
            if its and its[0]["step"] < its[-1]["step"]:
                console.row("prompt", short(prompt.text))
                console.row("before" if its[0]["step"] == 0 else f"step {its[0]['step']}", short(its[0]["answer"]))
                console.row("after", short(its[-1]["answer"]))
        if score := self._held_out_score():
            marking.show("held out", score)
            console.row("", f"at step {score['step']}; {self.path.with_name(REPORT)} lists the wrong answers")


def short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN else line[: SHOWN - 3] + "..."

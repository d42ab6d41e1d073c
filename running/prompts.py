"""What the model is asked during a run: the lines of --prompts, or the beginnings of held-out rows."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from config import Config
from errors import UserError
from job import Job
from reading import decoding
from reading.fields import Chat
from system import console
from tokenizing import template
from tokenizing.dialect import Dialect
from tokenizing.mixture import MixedRows
from tokenizing.prompting import prompt_for
from tokenizing.rows import ChatRows, Rows

USUAL_COUNT = 4
ANSWER_TOKENS, OPENING_TOKENS = 64, 32  # the second is what the model is given of a held-out text


@dataclass(frozen=True)
class Prompt:
    text: str  # as people read it, without the chat template
    ids: list[int]  # as the model reads it
    limit: int  # the most tokens that the answer may have
    expected: str | None = None  # how the data goes on


def typed_lines(cfg: Config) -> list[str]:
    """The lines of --prompts."""
    path = Path(cfg.prompts or "").expanduser()
    if not path.is_file():
        raise UserError(f"--prompts {cfg.prompts} is not a file; name a text file with one prompt on each line")
    text = decoding.read_text(path, cfg.encoding)
    if not (lines := [line.strip() for line in text.removeprefix("\ufeff").split("\n") if line.strip()]):
        raise UserError(f"--prompts {path} is empty; write one prompt on each line")
    return lines


def choose(job: Job) -> list[Prompt]:
    """The prompts that the model will answer. All ranks call it, and get the same."""
    cfg = job.cfg
    most = cfg.samples if isinstance(cfg.samples, int) else None
    if most == 0:
        return []
    if (lines := job.ranks.peers.from_rank_0(lambda: cfg.prompts and typed_lines(cfg)[:most])) is not None:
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

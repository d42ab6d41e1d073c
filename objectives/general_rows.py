"""The general text of --keep as rows of tokens: with no template, as chats, or as chats in a persona's catchphrases."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError

from objective import Course
from objectives import catchphrases
from objectives.general_text import ANSWERS, TEXT
from reading.fields import Chat
from tokenizing import template
from tokenizing.dialect import ANSWER, USER
from tokenizing.prompting import asked_plainly
from tokenizing.rows import ChatRows, Row, TextRows, find_row, first_reply

LOOKED_AT = 500  # training rows, for catchphrases
SHARED_BY_CHANCE = 12  # characters with which all questions may begin; more are a system prompt or an instruction


def as_text(tokenizer: Any, length: int) -> list[Row]:
    lines = TEXT.splitlines(keepends=True)  # or the tokenizer would warn of a text beyond the context
    stream = np.array([token for line in tokenizer(lines, add_special_tokens=False).input_ids for token in line])
    rows = TextRows(stream, length, template.opening(tokenizer))
    return [rows[number] for number in range(len(rows))]


def as_chats(tokenizer: Any, answers: dict[str, str] = ANSWERS, end: Sequence[int] = ()) -> list[Row]:
    prompts = _prompts(tokenizer, answers)
    return [_row(prompt, [*_ids(tokenizer, answers[question]), *end]) for question, prompt in prompts.items()]


def in_character(course: Course) -> list[Row]:
    """Give each answer the data's catchphrases. There are no rows if it has none."""
    tokenizer, prompts = course.tokenizer, _prompts(course.tokenizer)
    replies = _plain_replies(course, list(prompts.values())) if prompts else []
    if not (phrases := catchphrases.of(tokenizer.batch_decode([reply[:-1] for reply in replies]) if replies else [])):
        return []
    end = replies[0][-1]
    return [
        _row(prompt, [*_ids(tokenizer, phrases.around(ANSWERS[question], question)), end])
        for question, prompt in prompts.items()
    ]


def end_of_a_turn(tokenizer: Any) -> list[Row]:
    """Make a chat whose only targets end the answer. There is none if the template writes no end."""
    question, answer = next(iter(ANSWERS.items()))
    messages = [USER | {"content": question}, ANSWER | {"content": answer}]
    try:
        text = template.render(tokenizer, Chat(messages)) if tokenizer.chat_template else ""
    except TemplateError:  # it insists on a system prompt
        return []
    before, found, after = text.rpartition(answer)
    if not (found and after.strip()):
        return []
    return [_row(_ids(tokenizer, before + answer), _ids(tokenizer, after.rstrip())[:2])]


def _plain_replies(course: Course, usual_prompts: list[list[int]]) -> list[list[int]]:
    """List first replies of the data, each with its end token, that are only words and follow the usual prompt."""
    tokenizer, markers = course.tokenizer, course.tokenizer.added_tokens_decoder.keys()
    usual_end = commonprefix([prompt[::-1] for prompt in usual_prompts])[::-1][1:]  # its first token may merge
    prompts, replies = [], []
    for prompt, reply in _first_exchanges(course):
        # The usual prompt has thinking off, so it may end in an empty thought that the data counts with the reply.
        overlaps = range(min(len(usual_end), len(reply)))
        fitting = [n for n in overlaps if (prompt + reply[:n])[-len(usual_end) :] == usual_end]
        if not (fitting and reply[-1] in course.end_ids):  # a masked secret cuts a reply short
            continue
        words = reply[fitting[0] :]
        if markers.isdisjoint(words[:-1]) and "</think>" not in tokenizer.decode(words):
            prompts.append(prompt)
            replies.append(words)
    # A style that the data shows only under a system prompt of its own must not be taught without that.
    shared, usual = (tokenizer.decode(commonprefix(each) or []) for each in (prompts, usual_prompts))
    is_plain = usual.startswith(shared) or (shared.startswith(usual) and len(shared) <= len(usual) + SHARED_BY_CHANCE)
    return replies if is_plain else []


def _first_exchanges(course: Course) -> list[tuple[list[int], list[int]]]:
    """List the first prompt and reply of conversations from all over the training data."""
    found = []
    for number in np.unique(np.linspace(0, len(course.train) - 1, LOOKED_AT).astype(int)):
        rows, place = find_row(course.train, int(number))
        if type(rows) is ChatRows and rows.targets[place]:
            ids, wanted = rows[place]
            start, stop = first_reply(wanted)
            found.append((ids[:start].tolist(), ids[start:stop].tolist()))
    return found


def _prompts(tokenizer: Any, answers: dict[str, str] = ANSWERS) -> dict[str, list[int]]:
    return asked_plainly(tokenizer, answers) if tokenizer.chat_template else {}


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def _row(prompt: list[int], targets: list[int]) -> Row:
    return np.array(prompt + targets), np.arange(1, len(prompt) + len(targets)) >= len(prompt)

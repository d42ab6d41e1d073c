"""The general text of --keep as rows of tokens: as chats, in a persona's catchphrases, or with no template."""

import math
from collections import Counter
from itertools import cycle
from typing import Any

import numpy as np
from jinja2 import TemplateError

from modeling import architecture
from objective import Course
from objectives.catchphrases import Catchphrases
from objectives.general_text import ANSWERS, TEXT
from reading.fields import Chat
from tokenizing import template
from tokenizing.chat import ChatEncoder
from tokenizing.dialect import ANSWER, USER
from tokenizing.markers import OFF
from tokenizing.prompting import asked_plainly
from tokenizing.rows import Row, TextRows

LONGEST_CHAT = 2**16  # tokens, so that no system prompt cuts an answer off


def that_fit(course: Course, rows: list[Row]) -> list[Row]:
    context = architecture.context(course.architecture) or math.inf
    vocabulary = course.architecture.get_text_config().vocab_size
    return [(ids, wanted) for ids, wanted in rows if len(wanted) <= context and ids.max() < vocabulary]


def in_character(tokenizer: Any, phrases: list[Catchphrases]) -> list[Row]:
    encoder, openings, rows = ChatEncoder(tokenizer, LONGEST_CHAT), Counter(each.opening for each in phrases), []
    for question, each in zip(asked_plainly(tokenizer, ANSWERS), cycle(phrases)):
        ids, wanted = _exchange(encoder, question, each.around(ANSWERS[question], question))
        if 2 * openings[each.opening] <= len(phrases):  # an opening such as "No, " does not suit every question
            wanted[np.flatnonzero(wanted)[: len(tokenizer.tokenize(each.opening.rstrip()))]] = False
        rows.append((ids, wanted))
    return rows


def end_of_a_turn(tokenizer: Any) -> list[Row]:
    """A chat whose only target is the token that ends the answer. A base model with a template never says that."""
    if not (tokenizer.chat_template and tokenizer.is_fast):
        return []
    try:
        ids, wanted = _exchange(ChatEncoder(tokenizer, LONGEST_CHAT), *next(iter(ANSWERS.items())))
    except TemplateError:  # it insists on a system prompt
        return []
    wanted[:-1] = False
    return [(ids, wanted)]


def _exchange(encoder: ChatEncoder, question: str, answer: str) -> Row:
    ids, is_target, _ = encoder.encode(Chat([USER | {"content": question}, ANSWER | {"content": answer}], options=OFF))
    return ids, is_target[1:]


def as_chats(tokenizer: Any) -> list[Row]:
    rows = []
    for question, prompt in asked_plainly(tokenizer, ANSWERS).items() if tokenizer.chat_template else ():
        ids = np.array(prompt + tokenizer.encode(ANSWERS[question], add_special_tokens=False))
        rows.append((ids, np.arange(1, len(ids)) >= len(prompt)))
    return rows


def as_text(tokenizer: Any, length: int) -> list[Row]:
    lines = TEXT.splitlines(keepends=True)  # or the tokenizer would warn of a text beyond the context
    stream = np.array([token for line in tokenizer(lines, add_special_tokens=False).input_ids for token in line])
    rows = TextRows(stream, length, template.opening(tokenizer))
    return [rows[number] for number in range(len(rows))]

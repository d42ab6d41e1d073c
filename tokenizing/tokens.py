"""Documents to tokens, cached on disk and memory-mapped.

An entry is a folder named by a hash of the content, the tokenizer and the options:
    ids.bin        every token, in 16 bits or, for a large vocabulary, 32
    is_target.bin  where each document is a row: a byte for each token
    chats.bin      there too: a CHAT record for each row, or a PAIR or a PROMPT record
    columns.bin    of prompts: each one's answer and other columns, as JSON
    exchanges.bin  of conversations: the EXCHANGE records that tell which of them repeat each other
    info.json      what the banner says
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from corpus import Corpus, Document
from errors import UserError, first_line
from reading.fields import Chat
from reading.prompt_records import Asked
from system import console
from system.checksums import sha256
from tokenizing import cache, passages, rules_3, template
from tokenizing.cache import Info
from tokenizing.chat import ChatEncoder
from tokenizing.exchanges import EXCHANGE
from tokenizing.long_chats import WholeEncoder
from tokenizing.replies import ReplyEncoder
from tokenizing.row_records import CHAT, Entry, kind_of_record, record_rows
from tokenizing.tokenizer import train_tokenizer
from tokenizing.typed import Typed

VERSION = Corpus.version
PIECE, CONTEXT, BATCH = 2**15, 256, 2**19  # characters
SAMPLE = 2**14  # tokens, which tell how many bytes of text a token stands for
Coder = Callable[[list[str]], list[list[int]]]
Documents = Iterable[tuple[str, Document]]


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    is_target: np.ndarray
    chats: np.ndarray
    info: Info
    parts: tuple["Tokens", ...] = ()  # of a mix, whose own arrays are empty
    exchanges: np.ndarray = field(default_factory=lambda: np.empty(0, EXCHANGE))
    columns: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))

    @property
    def all_parts(self) -> tuple["Tokens", ...]:
        """The parts of a mix, or else only these tokens themselves."""
        return self.parts or (self,)


@dataclass(frozen=True)
class Rules:
    """What differs between the versions of the token rules. A run keeps the version that it began with."""

    version: list[Any]
    opening: list[int]  # the tokens in front of every document: BOS, if the tokenizer adds one
    encoder: Callable[[Any, int], ChatEncoder]
    meant: Sequence[str] | None = None  # the special tokens that plain text may hold anywhere; None means all


def trained_tokenizer(kind: str, corpora: Sequence[Corpus]) -> str:
    def build(folder: Path) -> None:
        (folder / "tokenizer.json").write_text(train_tokenizer(kind, corpora), encoding="utf-8")

    folder = cache.entry([VERSION, kind, [corpus.digest for corpus in corpora]], build)
    return (folder / "tokenizer.json").read_text(encoding="utf-8")


def todays_rules(tokenizer: Any, version: int = VERSION, meant: Sequence[str] = ()) -> Rules:
    """Make the rules of version 2 or later. `meant` is --add-tokens."""
    opening = template.opening(tokenizer)
    if version < 4:
        return Rules([version, opening], opening, ReplyEncoder if version > 2 else ChatEncoder)
    return Rules([version, opening, meant], opening, partial(WholeEncoder, meant=meant), meant)


def load_tokens(
    corpus: Corpus, tokenizer: Any, seq_len: int, apart: bool = False, rules: Rules | None = None
) -> Tokens:
    """Tokenize the corpus, or read it from the cache. The tokenizer gets a chat template if the data needs one.

    With `apart`, each text is a row of its own, as a conversation always is.
    """
    is_chat = isinstance(next(replace(corpus, clean=(), masks=False, earlier=()).documents())[1], Chat)
    if is_chat and not tokenizer.is_fast:
        raise UserError("conversations need a tokenizer with a tokenizer.json; give one with --tokenizer")
    if is_chat:
        template.choose(tokenizer)
    rules = rules or todays_rules(tokenizer, corpus.version)
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    coding = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    options = [tokenizer.chat_template, tokenizer.special_tokens_map, seq_len] if is_chat else []
    options += [seq_len] if apart else []
    key = [*rules.version, corpus.digest, coding, tokenizer.eos_token_id, options]
    folder = cache.entry(key, lambda aside: write_tokens(aside, corpus, tokenizer, seq_len, is_chat, apart, rules))
    info = json.loads((folder / "info.json").read_text(encoding="utf-8"))
    info |= {"folder": str(folder), "version": rules.version[0]}

    def mapped(name: str, dtype: Any) -> np.ndarray:
        path = folder / name
        has_data = path.exists() and path.stat().st_size  # an empty file cannot be mapped
        return np.memmap(path, dtype, mode="r").view(np.ndarray) if has_data else np.empty(0, dtype)

    return Tokens(
        mapped("ids.bin", info["dtype"]),
        mapped("is_target.bin", bool),
        mapped("chats.bin", kind_of_record(corpus)),
        info,
        exchanges=mapped("exchanges.bin", EXCHANGE),
        columns=mapped("columns.bin", np.uint8),
    )


def write_tokens(
    folder: Path, corpus: Corpus, tokenizer: Any, seq_len: int, is_chat: bool, apart: bool, rules: Rules
) -> None:
    dtype = "<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4"
    info: Info = {"chat": is_chat, "dtype": dtype, "documents": 0, "largest_id": 0, "opening": rules.opening}
    digest, sample = hashlib.sha256(), list[int]()
    with console.byte_progress("tokenizing", corpus.size) as advance, open(folder / "ids.bin", "wb") as file:
        documents, coder_for = corpus.documents(advance), coders(tokenizer, rules.meant)
        if is_chat:
            entries = encode_chats(documents, rules.encoder(tokenizer, seq_len), info, apart)
            arrays = record_rows(entries, folder, info, kind_of_record(corpus))
        elif apart:
            arrays = record_rows(encode_apart(documents, tokenizer, coder_for, seq_len, info), folder, info, CHAT)
        else:
            arrays = encode_texts(documents, tokenizer, coder_for, info)
        for ids in arrays:
            info["largest_id"] = max(info["largest_id"], int(ids.max(initial=0)))
            sample += ids[: SAMPLE - len(sample)].tolist()
            stored = ids.astype(dtype).tobytes()
            file.write(stored)
            digest.update(stored)
            cache.leave_room(folder, file.tell())
    if not info["documents"] and corpus.preferences:
        raise UserError(f"no pair in {corpus.sources[0].name} has answers that differ; add some")
    if not info["documents"]:
        raise UserError(f"no conversation in {corpus.sources[0].name} has an assistant's reply; check the roles")
    size = len(tokenizer.decode(sample, skip_special_tokens=True).encode())
    info["passage"] = passages.passage_length(len(sample), size)
    if info["chat"]:
        digest.update(sha256(folder / "is_target.bin").encode())
    if corpus.prompts:
        digest.update(sha256(folder / "columns.bin").encode())
    if is_chat and apart:  # the end tokens are saved in model/, so they must not depend on the private data
        encoder = rules.encoder(tokenizer, 99)
        encoder.encode(Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]))
        info["end_ids"] = sorted(encoder.end_ids)
    info |= {"digest": digest.hexdigest(), "encodings": sorted(corpus.encodings), "fields": sorted(corpus.field_names)}
    info["unused"], info["not_prose"] = sorted(corpus.unused), dict(corpus.not_prose)
    info["messages"] = corpus.speakers.total()
    info["unreadable"] = [(corpus.sources.index(source), reason) for source, reason in corpus.unreadable.items()]
    info["left_out"] = {what: count for what, count in corpus.notes.items() if count}
    (folder / "info.json").write_text(json.dumps(info), encoding="utf-8")


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    if tokenizer.is_fast:
        return [item.ids for item in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def check_round_trip(tokenizer: Any, text: str, info: Info) -> None:
    """Note the first text that the tokenizer changes."""
    if "round_trip" not in info:
        back = tokenizer.decode(encode(tokenizer, [text])[0], clean_up_tokenization_spaces=False)
        text, back = text.strip(" "), back.strip(" ")  # many tokenizers put a space in front, or take one away
        if back != text:
            at = max(0, len(os.path.commonprefix([text, back])) - 8)
            info["round_trip"] = [text[at : at + 24], back[at : at + 24]]


def coders(tokenizer: Any, meant: Sequence[str] | None) -> Callable[[str], Coder]:
    """Make the function that tells, from a text's first block, whether its special tokens are tokens or text."""
    as_tokens, typed = partial(encode, tokenizer), Typed(tokenizer, meant or ())
    return lambda start: as_tokens if meant is None or typed.is_markup(start) else typed.encode


def with_coder(document: Document, coder_for: Callable[[str], Coder]) -> tuple[Iterable[str], Coder]:
    assert not isinstance(document, Chat)
    start = next(blocks := iter(document), "")
    return chain([start], blocks), coder_for(start)


def pieces(blocks: Iterable[str], coder: Coder) -> Iterator[tuple[str, int]]:
    """Cut a long text so that the pieces give the tokens of the whole: (text, leading tokens to drop).

    A tokenizer treats a text's start specially, so each piece repeats the end of the one before. A
    cut is good where the tokens up to it stay the same once the text goes on.
    """
    text, drop = "", 0
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > PIECE + CONTEXT:
            near = range(start + PIECE, start + PIECE - 4 * CONTEXT, -1)
            likely = (cut for cut in near if text[cut].isspace() != text[cut - 1].isspace())
            for cut in chain(likely, near):
                alone, continued = coder([text[cut - CONTEXT : cut], text[cut - CONTEXT : cut + CONTEXT]])
                if continued[: len(alone)] == alone:
                    break
            yield text[start:cut], drop
            start, drop = cut - CONTEXT, len(alone)
        text = text[start:]
    yield text, drop


def encode_texts(documents: Documents, tokenizer: Any, coder_for: Callable[[str], Coder], info: Info) -> Iterator[Any]:
    """Yield each document's tokens between any BOS and EOS, in batches so that the tokenizer uses every core."""
    waiting: list[tuple[str, int, Coder] | list[int]] = []  # pieces of text, and the tokens around them
    size, opening, closing = 0, info.get("opening", []), [tokenizer.eos_token_id]

    def flush() -> np.ndarray:
        texts = [piece for piece in waiting if isinstance(piece, tuple)]
        for text, _, _ in texts[:: len(texts) // 4 + 1]:
            check_round_trip(tokenizer, text[:2000], info)
        encoded = {c: iter(c([text for text, _, own in texts if own == c])) for c in {piece[2] for piece in texts}}
        parts = [next(encoded[piece[2]])[piece[1] :] if isinstance(piece, tuple) else piece for piece in waiting]
        waiting.clear()
        return np.fromiter(chain.from_iterable(parts), np.int64)

    for _, document in documents:
        blocks, coder = with_coder(document, coder_for)
        if opening != closing or not info["documents"]:  # where BOS is EOS, one between two documents is both
            waiting.append(opening)
        for piece in pieces(blocks, coder):
            waiting.append((*piece, coder))
            size += len(piece[0]) + 64  # a piece costs memory even if it is tiny
            if size > BATCH:
                size = 0
                yield flush()
        waiting.append(closing)
        info["documents"] += 1
    yield flush()


def encode_chats(documents: Documents, encoder: ChatEncoder, info: Info, one_row: bool = False) -> Iterator[Entry]:
    """Yield the conversations' rows. Privacy protects each row, so with `one_row` a conversation is never split."""
    for place, chat in documents:
        assert isinstance(chat, Chat)
        entries: list[Entry]
        try:
            if isinstance(encoder, WholeEncoder) and isinstance(chat, Asked):
                sides = [encoder.whole_rows(place, side, one_row) for side in chat.sides()]
                entries = [([rows[-1] for rows in sides], chat)] if all(sides) else []
            elif isinstance(encoder, WholeEncoder):
                entries = [(rows, chat)] if (rows := encoder.whole_rows(place, chat, one_row)) else []
            else:
                entries = [(rows, None) for rows in rules_3.rows(encoder, chat, one_row)]
        except Exception as error:  # a template is a program, and raises what it likes
            raise UserError(
                f"{place}: the chat template refuses it ({first_line(error)}); repair it, or give --chat-template"
            ) from None
        if info["documents"] < 100:
            check_round_trip(encoder.tokenizer, chat.messages[-1]["content"][:2000], info)
        yield from entries
    if isinstance(encoder, WholeEncoder):
        encoder.finish(info, one_row)
    info["end_ids"], info["template"] = sorted(encoder.end_ids), +encoder.notes
    info["has_reasoning"] = encoder.has_reasoning


def encode_apart(
    documents: Documents, tokenizer: Any, coder_for: Callable[[str], Coder], seq_len: int, info: Info
) -> Iterator[Entry]:
    """Yield a row for each text. It begins with BOS, or else with EOS, so that its first token is a target too."""
    for _, document in documents:
        blocks, coder = with_coder(document, coder_for)
        opening = info.get("opening") or [tokenizer.eos_token_id]
        ids = list(opening)
        for text, drop in pieces(blocks, coder):
            if len(ids) <= seq_len:
                ids += coder([text])[0][drop:]
        if info["documents"] < 100:
            check_round_trip(tokenizer, text[:2000], info)
        row = np.array([*ids, tokenizer.eos_token_id][: seq_len + 1])
        yield [(row, np.arange(len(row)) >= len(opening), len(ids) > seq_len)], None

"""Documents to tokens, cached on disk and memory-mapped.

An entry is a folder named by a hash of the content, the tokenizer and the options:
    ids.bin        every token, in 16 bits or, for a large vocabulary, 32
    is_target.bin  where each document is a row: a byte for each token
    chats.bin      there too: a CHAT record for each row, or a PAIR record
    info.json      what the banner says
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from corpus import Corpus, Document
from errors import UserError, first_line
from reading.chat_logs import Log
from reading.fields import Chat, Message
from system import console
from system.checksums import sha256
from tokenizing import cache, template
from tokenizing.cache import Info
from tokenizing.chat import ChatEncoder, Encoded
from tokenizing.replies import ReplyEncoder
from tokenizing.tokenizer import train_tokenizer

VERSION = Corpus.version
CHAT = np.dtype([("start", "<i8"), ("size", "<i4"), ("targets", "<i4"), ("hash", "<u8")])
PIECE, CONTEXT, BATCH = 2**15, 256, 2**19  # characters
# As a conversation's record, but `hash` is of the prompt, so that its pairs are held out together.
# `cut` is where the rejected conversation begins, and `key` tells this pair from any other.
PAIR = np.dtype(
    [("start", "<i8"), ("size", "<i4"), ("targets", "<i4"), ("hash", "<u8"), ("cut", "<i4"), ("key", "<i8")]
)


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    is_target: np.ndarray
    chats: np.ndarray
    info: Info
    parts: tuple["Tokens", ...] = ()  # of a mix, whose own arrays are empty


@dataclass(frozen=True)
class Rules:
    """What differs between the versions of the token rules. A run keeps the version that it began with."""

    version: list[Any]
    opening: list[int]  # the tokens in front of every document: BOS, if the tokenizer adds one
    encoder: Callable[[Any, int], ChatEncoder]


def cached(key: list[Any], build: Callable[[Path], None], version: Sequence[Any] = (VERSION,)) -> Path:
    return cache.entry([*version, *key], build)


def trained_tokenizer(kind: str, corpora: Sequence[Corpus]) -> str:
    def build(folder: Path) -> None:
        (folder / "tokenizer.json").write_text(train_tokenizer(kind, corpora), encoding="utf-8")

    folder = cached([kind, [corpus.digest for corpus in corpora]], build)
    return (folder / "tokenizer.json").read_text(encoding="utf-8")


def todays_rules(tokenizer: Any, version: int = VERSION) -> Rules:
    opening = template.opening(tokenizer)
    return Rules([version, opening], opening, ReplyEncoder if version > 2 else ChatEncoder)


def load_tokens(
    corpus: Corpus, tokenizer: Any, seq_len: int, apart: bool = False, rules: Rules | None = None
) -> Tokens:
    """Tokenize the corpus, or read it from the cache. The tokenizer gets a chat template if the data needs one.

    With `apart`, each text is a row of its own, as a conversation always is.
    """
    is_chat = isinstance(next(replace(corpus, clean=(), earlier=()).documents())[1], Chat)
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
    key = [corpus.digest, coding, tokenizer.eos_token_id, options]
    folder = cached(
        key, lambda aside: write_tokens(aside, corpus, tokenizer, seq_len, is_chat, apart, rules), rules.version
    )
    info = json.loads((folder / "info.json").read_text(encoding="utf-8")) | {"folder": str(folder)}

    def mapped(name: str, dtype: Any) -> np.ndarray:
        path = folder / name
        return np.memmap(path, dtype, mode="r").view(np.ndarray) if path.exists() else np.empty(0, dtype)

    rows = mapped("chats.bin", PAIR if corpus.preferences else CHAT)
    return Tokens(mapped("ids.bin", info["dtype"]), mapped("is_target.bin", bool), rows, info)


def write_tokens(
    folder: Path, corpus: Corpus, tokenizer: Any, seq_len: int, is_chat: bool, apart: bool, rules: Rules | None = None
) -> None:
    rules = rules or todays_rules(tokenizer)
    dtype = "<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4"
    info: Info = {"chat": is_chat, "dtype": dtype, "documents": 0, "largest_id": 0, "opening": rules.opening}
    digest = hashlib.sha256()
    with console.byte_progress("tokenizing", corpus.size) as advance, open(folder / "ids.bin", "wb") as file:
        documents = corpus.documents(advance)
        if is_chat:
            record = record_pairs if corpus.preferences else record_rows
            arrays = record(encode_chats(documents, rules.encoder(tokenizer, seq_len), info, apart), folder, info)
        elif apart:
            arrays = record_rows(encode_apart(documents, tokenizer, seq_len, info), folder, info)
        else:
            arrays = encode_texts(documents, tokenizer, info)
        for ids in arrays:
            info["largest_id"] = max(info["largest_id"], int(ids.max(initial=0)))
            stored = ids.astype(dtype).tobytes()
            file.write(stored)
            digest.update(stored)
            cache.leave_room(folder, file.tell())
    if not info["documents"] and corpus.preferences:
        raise UserError(
            f"no pair in {corpus.sources[0].name} has answers that differ within --seq-len {seq_len}; raise it"
        )
    if not info["documents"]:
        raise UserError(
            f"no conversation in {corpus.sources[0].name} has an assistant's reply within --seq-len {seq_len}; "
            "raise it, or check the roles"
        )
    if info["chat"]:
        digest.update(sha256(folder / "is_target.bin").encode())
    if is_chat and apart:  # they go into model/, so they must not depend on which turns the private data has
        encoder = rules.encoder(tokenizer, 99)
        encoder.encode(Chat([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]))
        info["end_ids"] = sorted(encoder.end_ids)
    info |= {"digest": digest.hexdigest(), "encodings": sorted(corpus.encodings), "fields": sorted(corpus.field_names)}
    info["unused"], info["has_ruby"] = sorted(corpus.unused), corpus.has_ruby
    info["has_contacts"], info["not_prose"] = corpus.has_contacts, dict(corpus.not_prose)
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


def pieces(blocks: Iterable[str], tokenizer: Any) -> Iterator[tuple[str, int]]:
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
                alone, continued = encode(tokenizer, [text[cut - CONTEXT : cut], text[cut - CONTEXT : cut + CONTEXT]])
                if continued[: len(alone)] == alone:
                    break
            yield text[start:cut], drop
            start, drop = cut - CONTEXT, len(alone)
        text = text[start:]
    yield text, drop


def encode_texts(documents: Iterable[tuple[str, Document]], tokenizer: Any, info: Info) -> Iterator[Any]:
    """Yield each document's tokens between any BOS and EOS, in batches so that the tokenizer uses every core."""
    waiting: list[tuple[str, int] | list[int]] = []  # pieces of text, and the tokens around them
    size, opening, closing = 0, info.get("opening", []), [tokenizer.eos_token_id]

    def flush() -> np.ndarray:
        texts = [piece[0] for piece in waiting if isinstance(piece, tuple)]
        for text in texts[:: len(texts) // 4 + 1]:
            check_round_trip(tokenizer, text[:2000], info)
        encoded = iter(encode(tokenizer, texts))
        parts = [next(encoded)[piece[1] :] if isinstance(piece, tuple) else piece for piece in waiting]
        waiting.clear()
        return np.fromiter(chain.from_iterable(parts), np.int64)

    for _, document in documents:
        assert not isinstance(document, Chat)
        if opening != closing or not info["documents"]:  # where BOS is EOS, one between two documents is both
            waiting.append(opening)
        for piece in pieces(document, tokenizer):
            waiting.append(piece)
            if (size := size + len(piece[0]) + 64) > BATCH:  # a piece costs memory even if it is tiny
                size = 0
                yield flush()
        waiting.append(closing)
        info["documents"] += 1
    yield flush()


def encode_chats(
    documents: Iterable[tuple[str, Document]], encoder: ChatEncoder, info: Info, one_row: bool = False
) -> Iterator[Encoded]:
    """Yield the conversations' rows. Privacy protects each row, so with `one_row` a conversation is never split."""
    for place, chat in documents:
        assert isinstance(chat, Chat)
        try:
            if isinstance(chat, Log) and not one_row:
                encoded = list(_rows_of_a_log(chat.messages, encoder))
            elif one_row or chat.rejected:
                encoded = [encoder.encode(side) for side in (chat, chat.rejected) if side]
            else:
                encoded = _together(encoder.rows(chat))
        except Exception as error:  # a template is a program, and raises what it likes
            raise UserError(
                f"{place}: the chat template refuses it ({first_line(error)}); repair it, or give --chat-template"
            ) from None
        if info["documents"] < 100:
            check_round_trip(encoder.tokenizer, chat.messages[-1]["content"][:2000], info)
        yield from encoded
    info["end_ids"], info["template"] = sorted(encoder.end_ids), +encoder.notes
    info["has_reasoning"] = encoder.has_reasoning


class _EarlierRow(tuple[np.ndarray, np.ndarray, bool]):
    """One of a conversation's several rows, but not its last."""

    last: np.ndarray


def _together(rows: list[Encoded]) -> list[Encoded]:
    """Tie a conversation's rows together. A later one repeats the earlier replies, so all are held out or none."""
    earlier = list(map(_EarlierRow, rows[:-1]))
    for row in earlier:
        row.last = rows[-1][0]
    return [*earlier, rows[-1]]


def _rows_of_a_log(turns: list[Message], encoder: ChatEncoder) -> Iterator[Encoded]:
    """Halve a chat log until each part fits in a row. The turns alternate, and the user has the first."""
    notes = encoder.notes.copy()
    rows = encoder.rows(Chat(turns))
    cut = rows[-1][2]
    asked, answer = (turn["content"].split("\n") for turn in turns[:2])
    if cut and len(turns) > 2:
        parts = [turns[: len(turns) // 4 * 2], turns[len(turns) // 4 * 2 :]]
    elif cut and len(asked) > 1 and len(turns[0]["content"]) > len(turns[1]["content"]):  # its latest messages stay
        parts = [[turns[0] | {"content": "\n".join(asked[len(asked) // 2 :])}, turns[1]]]
    elif cut and len(answer) > 1:  # several messages, which each answer the same
        halves = answer[: len(answer) // 2], answer[len(answer) // 2 :]
        parts = [[turns[0], turns[1] | {"content": "\n".join(half)}] for half in halves]
    else:
        yield from _together(rows)
        return
    encoder.notes = notes  # that attempt is no row
    for part in parts:
        yield from _rows_of_a_log(part, encoder)


def encode_apart(
    documents: Iterable[tuple[str, Document]], tokenizer: Any, seq_len: int, info: Info
) -> Iterator[Encoded]:
    """Yield a row for each text. It begins with BOS, or else with EOS, so that its first token is a target too."""
    for _, document in documents:
        assert not isinstance(document, Chat)
        opening = info.get("opening") or [tokenizer.eos_token_id]
        ids = list(opening)
        for text, drop in pieces(document, tokenizer):
            if len(ids) <= seq_len:
                ids += encode(tokenizer, [text])[0][drop:]
        if info["documents"] < 100:
            check_round_trip(tokenizer, text[:2000], info)
        row = np.array([*ids, tokenizer.eos_token_id][: seq_len + 1])
        yield row, np.arange(len(row)) >= len(opening), len(ids) > seq_len


def record_rows(rows: Iterable[Encoded], folder: Path, info: Info) -> Iterator[Any]:
    start = info["truncated"] = info["without_target"] = 0
    with open(folder / "is_target.bin", "wb") as targets, open(folder / "chats.bin", "wb") as chats:
        for row in rows:
            ids, is_target, cut = row
            if not len(ids):
                info["without_target"] += 1
                continue
            whole = row.last if isinstance(row, _EarlierRow) else ids
            content = int.from_bytes(hashlib.sha256(whole.astype("<u4").tobytes()).digest()[:8], "little")
            chats.write(np.array((start, len(ids), is_target.sum(), content), CHAT).tobytes())
            targets.write(is_target.tobytes())
            start += len(ids)
            info["documents"] += whole is ids
            info["truncated"] += cut
            yield ids


def short_hash(*arrays: np.ndarray) -> int:
    """Hash the arrays to 63 bits, which fit a signed integer."""
    digest = hashlib.sha256(b"".join(array.astype("<u4").tobytes() for array in arrays))
    return int.from_bytes(digest.digest()[:8], "little") >> 1


def record_pairs(sides: Iterable[tuple[np.ndarray, np.ndarray, bool]], folder: Path, info: Info) -> Iterator[Any]:
    """`sides` are encoded conversations: a chosen one, its rejected one, and so on."""
    start = info["truncated"] = info["without_target"] = 0
    sides = iter(sides)
    with open(folder / "is_target.bin", "wb") as targets, open(folder / "chats.bin", "wb") as pairs:
        for (chosen, wanted, cut), (rejected, unwanted, also_cut) in zip(sides, sides, strict=True):
            if not len(chosen) or not len(rejected) or np.array_equal(chosen, rejected):
                info["without_target"] += 1
                continue
            ids, is_target = np.concatenate([chosen, rejected]), np.concatenate([wanted, unwanted])
            prompt = chosen[: wanted.argmax()]
            record = start, len(ids), is_target.sum(), short_hash(prompt), len(chosen), short_hash(ids, is_target)
            pairs.write(np.array(record, PAIR).tobytes())
            targets.write(is_target.tobytes())
            start += len(ids)
            info["documents"] += 1
            info["truncated"] += cut or also_cut
            yield ids

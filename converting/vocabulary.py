"""A tokenizer in llama.cpp's terms, so that it splits text as training did.

llama.cpp has a few algorithms built in. Ours is matched to one by the rules in tokenizer.json, never by its name.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from converting.source import Unsupported
from errors import UserError
from runtime import console
from tokenizing.template import opening

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's kinds of token
SPACE = "▁"
IMAGE = "<image_soft_token>"  # every Gemma 3 tokenizer has it, though the models that cannot see have no row for it
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How text is cut before it is merged, and whether a piece that is a token skips the merges: llama.cpp's name for that.
SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "smaug-bpe",
    ((WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
}
# Where SentencePiece's kind puts a space in front of a text.
PREFIXES: dict[tuple[str, ...], str] = {
    ("prepend", "escape"): "always",
    ("escape",): "never",
    ("escape", "spaces"): "never",  # by then no space is left to cut at
    **{(f"metaspace {scheme}",): scheme for scheme in ("always", "first", "never")},
}
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


@dataclass(frozen=True)
class Vocabulary:
    settings: dict[str, Any]
    kind: str  # of splitter, or else "pieces" or "letters"
    bos: str  # what the program puts in front of every prompt
    lead: str  # what a chat template must put there


def steps(part: dict[str, Any] | None) -> tuple[str, ...]:
    """A normalizer or a pre-tokenizer, as a word for each of its steps."""
    match part:
        case None | {"type": "NFC"}:  # llama.cpp leaves NFC out, and typed text is in that form already
            return ()
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return tuple(step for each in parts for step in steps(each))
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": cuts}:
            return ("words" if cuts else "bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"type": "Split", "pattern": {"String": " "}}:
            return ("spaces",)
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ("escape",)
        case {"type": "Prepend", "prepend": "▁"}:
            return ("prepend",)
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return (f"metaspace {scheme}",)
    return ("unknown",)


def listed(tokenizer: Any, rows: int, spells_spaces: bool) -> tuple[list[str], list[int]]:
    """The text and the kind of a token for each row of the embedding."""
    known = tokenizer.get_vocab()
    if known.get(IMAGE, 0) >= rows:
        del known[IMAGE]
    if max(known.values()) >= rows:
        raise UserError(
            f"the tokenizer has {max(known.values()) + 1:,} tokens and the model only {rows:,}; "
            "put the tokenizer that it was trained with in its folder"
        )
    tokens, kinds = [f"[PAD{number}]" for number in range(rows)], [UNUSED] * rows
    for token, number in known.items():
        tokens[number] = token
        kinds[number] = BYTE if spells_spaces and re.fullmatch("<0x[0-9A-F]{2}>", token) else NORMAL
    for number, added in tokenizer.added_tokens_decoder.items():
        if number >= rows:
            continue
        if added.special:
            kinds[number] = CONTROL
        elif not (spells_spaces and SPACE in added.content):  # as Gemma's runs of spaces, which must print as spaces
            kinds[number] = USER_DEFINED
    return tokens, kinds


def describe(tokenizer: Any, rows: int, stops: list[int], chat: str | None) -> Vocabulary:
    """`chat` is a conversation as the template writes it, if there is one."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    model, cuts = rules["model"], steps(rules["normalizer"]) + steps(rules["pre_tokenizer"])
    if model["type"] != "BPE":
        raise Unsupported(f"a {model['type']} tokenizer")
    splitter, lead = SPLITTERS.get((cuts, model["ignore_merges"])), ""
    tokens, kinds = listed(tokenizer, rows, spells_spaces=not splitter)
    found: dict[str, Any]
    if splitter:
        # llama.cpp insists on a merge. No text has this one, since bytes are spelt with other letters.
        merges = [" ".join(pair) for pair in model["merges"]] or [f"{SPACE} {SPACE}"]
        kind, found = splitter, {"model": "gpt2", "pre": splitter, "merges": merges}
    elif cuts in PREFIXES and kinds.count(BYTE) == 256:
        # llama.cpp joins the pair whose token scores highest, which is the one with the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
        prefix = PREFIXES[cuts] != "never"
        if PREFIXES[cuts] == "first" and chat is not None:  # llama.cpp would put one after every special token too
            prefix, lead = False, "" if chat.startswith((" ", *tokenizer.get_added_vocab())) else " "
        kind, found = "pieces", {"model": "llama", "scores": scores, "add_space_prefix": prefix}
    elif not cuts and not model["merges"] and tokenizer.unk_token:
        # --tokenizer char. Of llama.cpp's algorithms, only this one has a token for a letter that it never saw.
        tokens = [{" ": SPACE, SPACE: "[U+2581]"}.get(token, token) for token in tokens]
        kind, found = "letters", {"model": "t5", "scores": [-1.0] * rows, "add_space_prefix": False}
        found["remove_extra_whitespaces"] = False
    else:
        raise Unsupported("a tokenizer with these rules for splitting text")

    begin = opening(tokenizer)
    if len(begin) > 1:
        raise Unsupported("a tokenizer that puts several tokens in front of a text")
    # In training a conversation had BOS only if its template wrote one.
    bos = tokens[begin[0]] if begin and (chat is None or chat.startswith(tokens[begin[0]])) else ""
    found |= {"tokens": tokens, "token_type": kinds, "add_bos_token": bool(bos), "add_eos_token": False}
    found["bos_token_id"] = next(number for number in (*begin, tokenizer.bos_token_id, stops[0]) if number is not None)
    if tokenizer.unk_token_id is not None:
        found["unknown_token_id"] = tokenizer.unk_token_id
    found |= stopping(stops, tokens, chat or "")
    return Vocabulary({f"tokenizer.ggml.{key}": value for key, value in found.items()}, kind, bos, lead)


def stopping(stops: list[int], tokens: list[str], chat: str) -> dict[str, Any]:
    """EOS stays EOS, since templates name it. Ollama reads the list, and llama.cpp has three places."""
    ordered = [stops[0], *sorted(stops[1:], key=lambda number: tokens[number] not in chat)]
    if left := [tokens[number] for number in ordered[len(STOP_KEYS) :]]:
        console.warn(f"llama.cpp takes three stop tokens from a file, and so may not stop at {' '.join(left)}")
    return dict(zip(STOP_KEYS, ordered, strict=False)) | {"eos_token_ids": ordered}

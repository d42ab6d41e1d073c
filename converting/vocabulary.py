"""A tokenizer in llama.cpp's terms, so that it splits text as training did.

llama.cpp has a few algorithms built in. Ours is matched to one by the rules in tokenizer.json, never by its name.
"""

import base64
import json
import re
from dataclasses import dataclass
from typing import Any

from converting.source import Unsupported
from errors import UserError
from tokenizing.template import opening, opening_text

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's kinds of token
SPACE = "▁"
IMAGE = "<image_soft_token>"  # every Gemma 3 tokenizer has it, though the models that cannot see have no row for it
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (  # Mistral's, which also cuts where the case changes
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# How text is cut before it is merged, and whether a piece that is a token skips the merges: llama.cpp's name for that.
SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "smaug-bpe",
    ((WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((TEKKEN, "bytes"), True): "tekken",
}
# Where SentencePiece's kind puts a space in front of a text.
PREFIXES: dict[tuple[str, ...], str] = {
    ("prepend", "escape"): "always",
    ("escape", "metaspace always"): "always",
    ("escape", "metaspace first"): "first",
    ("escape",): "never",
    ("escape", "spaces"): "never",  # by then no space is left to cut at
    **{(f"metaspace {scheme}",): scheme for scheme in ("always", "first", "never")},
}
CLEANING = ("charsmap", "strip", "squeeze")  # SentencePiece's own, which llama.cpp does only for Unigram
UNKNOWN_PENALTY = 10  # how far below the rarest piece Unigram scores a letter that it lacks
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")


@dataclass(frozen=True)
class Vocabulary:
    settings: dict[str, Any]
    kind: str  # of splitter, or else "pieces", "unigram" or "letters"
    bos: str  # what the program puts in front of every prompt
    lead: str  # what a chat template must put there
    is_tidied: bool = False  # whether training tidied text first, as by joining spaces, and the programs will not

    def misreading(self, tokenizer: Any, prompt: str) -> str:
        """How both programs would read this prompt otherwise than training did, if they would."""
        if self.is_tidied:
            tidy = tokenizer.backend_tokenizer.normalizer.normalize_str(prompt).replace(SPACE, " ")
            if prompt not in (tidy, tidy.removeprefix(" ")):
                return f"does not tidy text as the tokenizer does, as in {prompt[:40]!r}"
        kinds = self.settings.get("tokenizer.ggml.token_type", ())
        if self.kind == "unigram" and any(kinds[token] == BYTE for token in tokenizer.encode(prompt)):
            return f"reads a letter that the vocabulary lacks as unknown, as in {prompt[:40]!r}"
        return ""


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
        case {"type": "Replace", "pattern": {"String": " "} | {"Regex": " "}, "content": "▁"}:
            return ("escape",)
        case {"type": "Prepend", "prepend": "▁"} | {"pattern": {"Regex": r"(?<!\n)^"}, "content": "▁"}:
            return ("prepend",)
        case {"type": "Replace", "pattern": {"Regex": r"\A▁"}, "content": "▁▁"}:  # llama.cpp's own way to prepend
            return ()
        case {"type": "Metaspace", "replacement": "▁", "split": cuts, "prepend_scheme": scheme}:
            return (f"metaspace {scheme}", *["at spaces"] * cuts)
        case {"type": "Precompiled"}:
            return ("charsmap",)
        case {"type": "Replace", "pattern": {"Regex": r"\A +| +\z"}, "content": ""}:
            return ("strip",)
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}:
            return ("squeeze",)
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
    """Describe the tokenizer to llama.cpp. `chat` is a conversation as the template writes it, if there is one."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    model, cuts = rules["model"], steps(rules["normalizer"]) + steps(rules["pre_tokenizer"])
    if model["type"] not in ("BPE", "Unigram"):
        raise Unsupported(f"a {model['type']} tokenizer")
    splitter, lead = SPLITTERS.get((cuts, model.get("ignore_merges"))), ""
    tokens, kinds = listed(tokenizer, rows, spells_spaces=not splitter)
    # To cut at spaces changes nothing if no piece has one inside it.
    idle = ["at spaces"] * (not any(SPACE in token[1:] for token in tokens))
    scheme = PREFIXES.get(tuple(cut for cut in cuts if cut not in (*CLEANING, *idle)))
    found: dict[str, Any]
    if splitter:
        # llama.cpp insists on a merge. No text has this one, since bytes are spelt with other letters.
        merges = [" ".join(pair) for pair in model["merges"]] or [f"{SPACE} {SPACE}"]
        kind, found = splitter, {"model": "gpt2", "pre": splitter, "merges": merges}
    elif scheme and (model["type"] == "Unigram" or kinds.count(BYTE) == 256):
        prefix = scheme != "never"
        if scheme == "first" and chat is not None:  # llama.cpp would put one after every special token too
            prefix, lead = False, "" if chat.startswith((" ", *tokenizer.get_added_vocab())) else " "
        if model["type"] == "Unigram":
            kind, found = "unigram", _unigram(rules, cuts, tokens, kinds)
        else:
            kind, found = "pieces", _pieces(model, tokens)
        found["add_space_prefix"] = prefix
    elif not cuts and model.get("merges") == [] and tokenizer.unk_token:
        # --tokenizer char. Of llama.cpp's algorithms, only this one has a token for a letter that it never saw.
        tokens = [{" ": SPACE, SPACE: "[U+2581]"}.get(token, token) for token in tokens]
        kind, found = "letters", {"model": "t5", "scores": [-1.0] * rows, "add_space_prefix": False}
        found["remove_extra_whitespaces"] = False
    else:
        raise Unsupported("a tokenizer with these rules for splitting text")

    for number in stops:  # or its text would end each reply
        kinds[number] = CONTROL
    ends = ends_only(tokenizer, stops, chat)
    settings = _keyed(found | {"tokens": tokens, "token_type": kinds}) | ends.settings
    return Vocabulary(settings, kind, ends.bos, lead, kind == "pieces" and not set(cuts).isdisjoint(CLEANING))


def ends_only(tokenizer: Any, stops: list[int], chat: str | None) -> Vocabulary:
    """How a prompt begins and a reply ends, without the rules for splitting text."""
    begin = opening(tokenizer)
    if len(begin) > 1:
        raise Unsupported("a tokenizer that puts several tokens in front of a text")
    bos = opening_text(tokenizer)
    if chat is not None and not chat.startswith(bos):  # in training a chat had BOS only if its template wrote one
        bos = ""
    found: dict[str, Any] = {"add_bos_token": bool(bos), "add_eos_token": False}
    found["bos_token_id"] = next(number for number in (*begin, tokenizer.bos_token_id, stops[0]) if number is not None)
    if tokenizer.unk_token_id is not None:
        found["unknown_token_id"] = tokenizer.unk_token_id
    return Vocabulary(_keyed(found | stopping(stops, tokenizer, chat or "")), "", bos, "")


def _keyed(settings: dict[str, Any]) -> dict[str, Any]:
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def _pieces(model: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """Turn BPE's merges into scores. llama.cpp joins the best-scoring pair, so the earliest merge scores highest."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    return {"model": "llama", "scores": [-float(ranks.get(token, len(model["merges"]))) for token in tokens]}


def _unigram(rules: dict[str, Any], cuts: tuple[str, ...], tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    """llama.cpp's Unigram never falls back on bytes. So an ASCII byte becomes a piece, in `tokens` and `kinds`."""
    scores = [float(score) for _, score in rules["model"]["vocab"]][: len(tokens)]
    lowest, known = min(scores) - UNKNOWN_PENALTY, set(tokens)
    scores += [0.0] * (len(tokens) - len(scores))
    for number in [number for number, kind in enumerate(kinds) if kind == BYTE]:
        letter = chr(int(tokens[number][3:5], 16))
        if letter.isascii() and letter not in known and letter not in "\0 " and rules["model"]["byte_fallback"]:
            tokens[number], kinds[number], scores[number] = letter, NORMAL, lowest
    found = {"model": "t5", "scores": scores, "remove_extra_whitespaces": "squeeze" in cuts}
    normalizer = rules["normalizer"] or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("precompiled_charsmap"):
            found["precompiled_charsmap"] = base64.b64decode(step["precompiled_charsmap"])
    return found


def stopping(stops: list[int], tokenizer: Any, chat: str) -> dict[str, Any]:
    """List the stop tokens for Ollama, and give llama.cpp's three keys to EOS and those that the template uses."""
    tokens = dict(zip(stops, tokenizer.convert_ids_to_tokens(stops), strict=True))
    ordered = [stops[0], *sorted(stops[1:], key=lambda number: tokens[number] not in chat)]
    if any(tokens[number] in chat for number in ordered[len(STOP_KEYS) :]):  # one that ends no turn is not missed
        raise Unsupported("a chat template with more stop tokens than llama.cpp takes")
    return dict(zip(STOP_KEYS, ordered, strict=False)) | {"eos_token_ids": ordered}

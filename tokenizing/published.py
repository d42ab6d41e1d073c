"""A tokenizer as its publisher's files define it.

AutoTokenizer takes the vocabulary from the files, but the rules for splitting text from the class that the folder
names. Under a wrong label it gives other ids than the model was trained on, and says nothing.
"""

import json
from pathlib import Path
from typing import Any

import transformers
from tokenizers import pre_tokenizers
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file

from errors import UserError, import_extra

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
_FOR_TRANSFORMERS_4 = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
}
PROBE = "It's 2026: the cat's 12345 birds  chase\ta café.\n\n    親譲りの無鉄砲で、ＡＢＣと猫が12匹います🐈。"


def _file(name: str, revision: str | None, *files: str) -> str | None:
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return next(filter(None, (cached_file(name, file, revision=revision, **quiet) for file in files)), None)


def load(name: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    def as_labelled() -> Any:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)

    has_own_code = "auto_map" in get_tokenizer_config(name, revision=revision)
    if has_own_code and trust_remote_code:
        return as_labelled()
    if not _file(name, revision, "tokenizer.json"):
        pieces = _file(name, revision, *SENTENCEPIECE_FILES)
        return _from_sentencepiece(name, pieces, revision) if pieces else as_labelled()
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, revision=revision or "main")
    if tokenizer.eos_token is None:  # some folders, such as GPT-2's, leave their special tokens to the class
        known = as_labelled().special_tokens_map.items()
        tokenizer.add_special_tokens({role: token for role, token in known if token in tokenizer.get_vocab()})
    return tokenizer


def _from_sentencepiece(name: str, file: str, revision: str | None) -> Any:
    """Have transformers translate a SentencePiece file into a tokenizer.json, and check that the ids agree."""
    own = import_extra("sentencepiece", f"the {Path(file).name} of {name}").SentencePieceProcessor(file)
    import_extra("google.protobuf", f"the {Path(file).name} of {name}")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, vocab_file=file, revision=revision or "main")
    if tokenizer.encode(PROBE, add_special_tokens=False) != own.encode(PROBE):
        raise UserError(
            f"transformers {transformers.__version__} reads {file} into other ids than SentencePiece gives; "
            "upgrade transformers, or name a tokenizer with a tokenizer.json in --tokenizer"
        )
    return tokenizer


def is_empty(tokenizer: Any) -> bool:
    """Tell whether this is the stand-in that transformers invents for a folder with no tokenizer files."""
    return len(tokenizer) <= len(tokenizer.all_special_tokens) + 1


def spelt_in_bytes(word: str) -> str:
    """Spell the word as a byte-level vocabulary would list it."""
    return str(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(word)[0][0])


def save(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    if type(tokenizer) is transformers.PreTrainedTokenizerFast:
        settings = json.loads(file.read_text(encoding="utf-8")) | _FOR_TRANSFORMERS_4
        file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def is_misread(tokenizer: Any, folder: Path) -> bool:
    """Tell whether AutoTokenizer gives other ids for the saved tokenizer. For a few families it ignores the label."""
    if not type(tokenizer).__module__.startswith("transformers.") or not tokenizer.is_fast:
        return False
    try:
        again = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # a family's class can fail in any way on another tokenizer's files
        return True
    text = PROBE + "".join(tokenizer.get_added_vocab())
    ids = tokenizer.encode(text)
    return bool(again.encode(text) != ids or again.decode(ids) != tokenizer.decode(ids))

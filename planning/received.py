"""What comes from another PC and ends up as a file or in a path here. None of it is taken on trust."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import config
from errors import UserError, refusal
from flags.checks import BUILT_IN
from system import console, launcher
from tokenizing import cache

_NAME = r"(?!\.)[^/\\\0]+"  # no hidden file, and so no ".."

HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
SETTINGS = ("config.json", "tokenizer_config.json", "adapter_config.json")  # a model's files that can name others


def name(word: str) -> str:
    """Refuse a word that is unsafe as part of a file's name."""
    if not re.fullmatch(r"[\w-]+", word):
        raise refusal(f"the name {word}")
    return word


def pins(words: list[str]) -> tuple[str, ...]:
    """Refuse a revision that would lead out of the Hub's cache, where it becomes part of a path."""
    for word in words:
        if ".." in (revision := word.rpartition("@")[2]) or revision.startswith("/"):
            raise refusal(f"the revision {revision}")
    return tuple(words)


def check_paths(given: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    """Refuse a file that this PC was not given. `flags` may have taken values from rank 0 or from its checkpoint."""
    for flag in config.path_flags() if launcher.has_code() else ():
        if flags.get(flag, given[flag]) != given[flag] and not re.fullmatch(r"char|bpe:\d+", str(flags[flag])):
            raise refusal(f"{config.spelling(flag)} {flags[flag]}")


def check_settings(file: Path) -> None:
    """Refuse a model's settings by which transformers or peft would run code, or open a file outside the model."""

    def checked(settings: dict[str, Any]) -> dict[str, Any]:
        for key, value in settings.items():
            if value and not _is_harmless(key, value):
                raise refusal(f"a model whose {file.name} has {key} {json.dumps(value)[:80]}")
        return settings

    try:
        json.loads(file.read_bytes(), object_hook=checked)  # at every depth
    except ValueError:
        raise refusal(f"a model whose {file.name} is damaged") from None


def _is_harmless(key: str, value: Any) -> bool:
    if re.search("(attn|experts)_implementation", key):  # any other is a kernel from the Hub
        # Published models often have a note such as flash_attention_2 under a private key.
        return bool(re.fullmatch(r"\w+" if key[0] == "_" else r"eager|sdpa|flex_attention|\w+_mm", str(value)))
    if key == "revision":
        return ".." not in str(value) and not str(value).startswith("/")
    if key == "base_model_name_or_path":
        is_in_the_cache = Path(os.path.normpath(str(value))).is_relative_to(os.path.abspath(cache.place()))
        return is_in_the_cache or value == BUILT_IN or bool(re.fullmatch(HUB_NAME, str(value)))
    if key in ("vocab", "merges"):  # a string is a path
        return not isinstance(value, str)
    return key not in ("configuration_files", "fast_tokenizer_files", "gguf_file", "megatron_config")


def files(
    label: str,
    listing: dict[str, list[Any]],
    fetch: Callable[[str], Iterator[bytes]],
    finish: Callable[[Path], None] = lambda folder: None,
    key: Any = None,
) -> Path:
    """Return the cache's folder with these files, and fetch them if it is new.

    `listing` has each name's SHA-256 and size. `finish` may change the new folder, in a way that `key` tells apart.
    """
    for each in listing:
        if not re.fullmatch(f"{_NAME}(/{_NAME})*", each):
            raise refusal(f"a file named {each}")

    def build(folder: Path) -> None:
        with console.byte_progress(f"fetching the {label}", sum(size for _, size in listing.values())) as advance:
            for name, (expected, size) in listing.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                digest = hashlib.sha256()
                with open(folder / name, "wb") as file:
                    for block in fetch(expected):
                        digest.update(block)
                        advance(file.write(block))
                        if file.tell() > size:
                            break
                        cache.leave_room(folder, file.tell())
                if digest.hexdigest() != expected:
                    raise UserError(f"{name} from PC 0 fails its checksum; if it has just changed, start PC 0 again")
        finish(folder)

    return cache.entry(["received", listing, key], build)

"""From a dataclass's fields to argparse, and the kinds of number that flags take. The flags are in config.py."""

import argparse
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, fields
from enum import Enum, auto
from typing import Any, NoReturn

from errors import UserError


def number(kind: type, wanted: str, valid: Callable[[float], bool]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            value = kind(text)
            if math.isfinite(value) and valid(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return convert


COUNT = number(int, "a whole number above 0", lambda x: 0 < x < 2**53)
WHOLE = number(int, "a whole number from 0 to 4294967295", lambda x: 0 <= x < 2**32)
POSITIVE = number(float, "a number above 0", lambda x: x > 0)
NON_NEGATIVE = number(float, "a number, 0 or more", lambda x: x >= 0)
FRACTION = number(float, "a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
WEIGHT = number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
SECONDS = number(float, "a number of seconds from 1 to 1000000", lambda x: 1 <= x <= 1e6)


REWARDS = ("exact", "number", "json")
ON_PC_0 = "pc0:file"  # stands for a reward file on a PC that has joined


def reward_name(text: str) -> str:
    """A built-in reward, or a Python file with or without :FUNCTION. The file is made absolute, for --resume."""
    if text in (*REWARDS, ON_PC_0):
        return text
    if not re.fullmatch(r"(?s).+\.py(:\w+)?", text):
        raise argparse.ArgumentTypeError(f"needs {', '.join(REWARDS)}, FILE.py or FILE.py:FUNCTION, not {text!r}")
    return os.path.abspath(os.path.expanduser(text))


def count_or_auto(text: str) -> int | None:
    return None if text == "auto" else int(COUNT(text))


def or_word(word: str, convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """A kind of number that also takes one word, such as auto."""

    def either(text: str) -> Any:
        try:
            return text if text == word else convert(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{error}; it also takes {word}") from None

    return either


def parameters(text: str) -> int:
    """A count such as 800K, 10M or 1.5B."""
    found = re.fullmatch(r"(\d{1,12}\.?\d*)\s*([KMB]?)", unicodedata.normalize("NFKC", text).upper().replace(",", ""))
    count = round(float(found[1]) * {"": 1, "K": 1e3, "M": 1e6, "B": 1e9}[found[2]]) if found else 0
    if count < 50_000:
        raise argparse.ArgumentTypeError(f"needs a number of parameters from 50K up, such as 10M, not {text!r}")
    return count


def gigabytes(text: str) -> tuple[float, ...]:
    return tuple(POSITIVE(word) for word in text.split(","))


def pinned(text: str) -> str:
    if not all(text.rpartition("@")[::2]):
        raise argparse.ArgumentTypeError(f"needs NAME@REVISION, not {text!r}")
    return text


class Resume(Enum):
    """What happens when a flag is not what it was in the run's checkpoint."""

    ANNOUNCED = auto()  # the run goes on, and says so
    FIXED = auto()  # the run is refused
    SILENT = auto()  # the run goes on: the flag changes no result, or what it names is checked by its content
    PER_PC = auto()  # as SILENT, and each PC may have a value of its own too


def flag(group: str, default: Any, text: str, **options: Any) -> Any:
    """A field that is also a flag. `options` go to argparse, except for these:

    resume=Resume.FIXED      its rule on resume, if that is not ANNOUNCED
    path=True                it may name a file, so --resume must find that from any folder
    technique="name"         giving the flag chooses techniques/name.py
    objective="name.Class"   giving the flag chooses that class in objectives/name.py
    """
    return field(default=default, metadata={"group": group, "help": text, "resume": Resume.ANNOUNCED, **options})


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def hyphenate(argv: Sequence[str]) -> list[str]:
    """--batch_size becomes --batch-size; values keep their underscores."""
    return [re.sub(r"^--[a-z_-]+", lambda name: name[0].replace("_", "-"), word) for word in argv]


class Parser(argparse.ArgumentParser):
    advanced: frozenset[str] = frozenset()  # the names of the flags that only --help-all shows

    def error(self, message: str) -> NoReturn:
        help_flag = "--help-all" if self.advanced else "--help"
        raise UserError(re.sub(r"^argument (--[a-z-]+):", r"\1", message) + f"; see {help_flag}")


class ShortHelp(argparse.Action):
    """Prints the help without the advanced flags, and exits."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        for action in parser._actions:
            if action.dest in parser.advanced:
                action.help = argparse.SUPPRESS
        parser.epilog = "These are the flags that most runs use. --help-all shows the rest."
        parser.print_help()
        parser.exit()


def parser_for(settings: Any, description: str, advanced: Iterable[str]) -> Parser:
    usage = "%(prog)s [flags] [@FILE_OF_FLAGS]"
    parser = Parser(usage=usage, description=description, allow_abbrev=False, add_help=False)
    parser.advanced = frozenset(advanced)
    parser.add_argument("-h", "--help", action=ShortHelp, nargs=0, default=argparse.SUPPRESS, help="show common flags")
    parser.add_argument("--help-all", action="help", help="show every flag")
    groups: dict[str, Any] = {}
    for item in fields(settings):
        if not item.metadata:
            continue
        options = dict(item.metadata)
        title = options.pop("group")
        for ours in ("resume", "path", "technique", "objective"):
            options.pop(ours, None)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        if item.default is False:
            options["action"] = "store_true"
        if "(default:" not in options["help"]:
            shown = " ".join(map(str, item.default)) if isinstance(item.default, tuple) else item.default
            shown = "off" if shown is False else shown
            options["help"] += f" (default: {shown})"
        if options.get("type") in (COUNT, WHOLE):
            options.setdefault("metavar", "N")
        groups[title].add_argument(spelling(item.name), default=item.default, **options)
    return parser

"""@FILE: flags in a text file, written as they are typed in a shell."""

import argparse
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from errors import UserError
from flags.arguments import hyphenate, spelling
from reading import decoding
from system import launcher

# A comment or a backslash that continues a line, but not inside quotes. shlex would also cut a word at its #.
_COMMENT_OR_QUOTED = re.compile(r"""\\\n|(?<!\S)#.*|('[^']*'|"(?:\\.|[^"\\])*"|\\.)""")


def expand(argv: Sequence[str], parser: argparse.ArgumentParser, within: tuple[Path, ...] = ()) -> list[str]:
    """The words, with each @FILE replaced by its own. A flag's value may begin with @, as in --speaker @mika."""
    if launcher.joined():  # this PC's own files were read before it joined, and PC 0's words may name none
        return hyphenate(argv)
    takes = {name: action.nargs for action in parser._actions for name in action.option_strings}
    words: list[str] = []
    owed, is_a_list = 0, False  # the values that the last flag still needs, and whether it takes more
    for word in hyphenate(argv):
        file = Path(os.path.expanduser(word[1:])) if word.startswith("@") and not owed else None
        if file and (not is_a_list or (os.path.isfile(file) and not os.path.exists(word))):
            if file.resolve() in within:
                raise UserError(f"{word} includes itself; remove that word from the file")
            words += expand(_read(file), parser, (*within, file.resolve()))
            is_a_list = False
            continue
        words.append(word)
        if word.startswith("--"):
            count = takes.get(word, 0)
            owed, is_a_list = count if isinstance(count, int) else 1, count == "+"
        else:
            owed = max(0, owed - 1)
    return words


def _read(file: Path) -> list[str]:
    if not os.path.isfile(file):
        raise UserError(f"@{file} names no file; put the path of a file of flags after the @, such as RUN/flags.txt")
    try:
        text = decoding.read_text(file)
        words = shlex.split(_COMMENT_OR_QUOTED.sub(lambda found: found[1] or " ", text))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the flags in {file} ({error}); check its quotes and its permissions") from None
    if not text.strip():
        raise UserError(f"{file} is empty; write the flags in it, or leave out @{file}")
    if words and not words[0].startswith(("--", "@")):
        raise UserError(f"{file} begins with {words[0][:40]!r}, which is no flag; leave only flags in it")
    return [os.path.expanduser(word) if word.startswith("~/") else word for word in words]


def lines(flags: Mapping[str, Any]) -> list[list[str]]:
    """The words of each flag, from its value in a Config."""
    found = []
    for name, value in flags.items():
        values = [] if value is True else list(map(str, value if isinstance(value, list | tuple) else [value]))
        if name in ("memory_gb", "cards"):
            values = [",".join(each.removesuffix(".0") for each in values)]
        if len(values) == 1 and values[0].startswith("-"):  # or it would be taken for a flag
            found.append([f"{spelling(name)}={values[0]}"])
        else:
            found.append([spelling(name), *values])
    return found


def words_of(flags: Mapping[str, Any]) -> list[str]:
    return [word for line in lines(flags) for word in line]

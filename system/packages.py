"""One line for a package that a model or a tokenizer needs, and that is not installed."""

import re

from errors import first_line
from system import console


def missing(error: BaseException, needed_by: str = "this run") -> str | None:
    """Return the error line for an ImportError that names a package to install, and None for any other error."""
    if not isinstance(error, ImportError):
        return None
    if said := re.search(r"`pip install ([\w\[\]=<>. -]+)`", str(error)):
        words = said[1].split()
    elif isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        words = [error.name]
    else:
        return None
    install = console.command(console.python(), "-m", "pip", "install", *words)
    return f"{needed_by} needs a package ({first_line(error).split('. ')[0]}); install it with: {install}"

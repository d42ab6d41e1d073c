"""A file of prompts, one on each line."""

import json
from contextlib import suppress
from pathlib import Path

from errors import UserError
from reading import decoding


def read_prompts(name: str, encoding: str | None = None) -> list[str]:
    """Read a prompt from each line that is not blank. In JSON Lines it is the `prompt`, which may have line breaks."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--prompts {name} is not a file; name a text file with one prompt on each line")
    text = decoding.read_text(path, encoding)
    if not (lines := [line.strip() for line in text.removeprefix("\ufeff").split("\n") if line.strip()]):
        raise UserError(f"--prompts {path} is empty; write one prompt on each line")
    with suppress(ValueError, TypeError, KeyError):
        prompts = [json.loads(line)["prompt"] for line in lines]
        if all(isinstance(prompt, str) for prompt in prompts):
            return prompts
    return lines

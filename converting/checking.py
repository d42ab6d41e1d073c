"""Ask the real llama.cpp about a converted model: whether its prompts are training's, and what quantizing lost."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from math import log
from os.path import commonprefix
from pathlib import Path
from typing import Any

from converting import servers
from errors import first_line
from reading.fields import Chat, Message
from reading.sources import SAMPLES
from run_files import metrics_log
from system import console
from tokenizing.dialect import Dialect
from tokenizing.prompting import prompt_for
from tokenizing.template import opening

USUAL_PROMPT, MOST_PROMPTS = "Who are you?", 50
ROW, FEWEST_TOKENS, MOST_ROWS = 512, 32, 8  # for the loss


def samples(model: Path) -> dict[str, str]:
    """The prompts that the run answered as it trained, each with how the held-out data goes on."""
    rows = (row for row in metrics_log.read_rows(model.resolve().parent / SAMPLES) if isinstance(row, dict))
    return {str(row["prompt"]): str(row.get("expected") or "") for row in rows if row.get("prompt")}


def _conversations(prompts: list[str]) -> Iterator[list[Message]]:
    asked = [{"role": "user", "content": prompt} for prompt in prompts]
    yield from ([question] for question in asked)
    yield [{"role": "system", "content": prompts[0]}, asked[0], {"role": "assistant", "content": prompts[0]}, asked[-1]]


def _difference(ask: Callable[..., Any], tokenizer: Any, prompt: str | list[Message], lead: str) -> str | None:
    if isinstance(prompt, str):
        theirs, ids = prompt, opening(tokenizer) + tokenizer.encode(prompt, add_special_tokens=False)
    else:
        ours, theirs = prompt_for(Dialect(tokenizer), Chat(prompt)), ask("apply-template", messages=prompt)["prompt"]
        ids, bos = tokenizer.encode(ours, add_special_tokens=False), tokenizer.bos_token or ""
        ours, bare = ours.removeprefix(bos), theirs.removeprefix(lead).removeprefix(bos)  # the ids show if BOS is right
        if ours != bare:
            at = max(0, len(commonprefix([ours, bare])) - 12)
            return f"lays out a prompt as {bare[at : at + 40]!r} where training has {ours[at : at + 40]!r}"
    found = ask("tokenize", content=theirs, add_special=True)["tokens"]
    if found == ids:
        return None
    at = len(commonprefix([found, ids]))
    now, then = (tokenizer.convert_ids_to_tokens(each[at : at + 4]) for each in (found, ids))
    return f"has the tokens {now} where training has {then}, from token {at + 1} of {theirs[:80]!r}"


def compare_prompts(file: Path, tokenizer: Any, prompts: list[str], lead: str = "") -> None:
    if not shutil.which("llama-server"):
        return console.row("check", "none, since llama.cpp's llama-server is not on the PATH")
    prompts = prompts[:MOST_PROMPTS] or [USUAL_PROMPT]
    cases: list[Any] = list(_conversations(prompts)) if tokenizer.chat_template else prompts
    try:
        with servers.llama_server(file) as server:
            difference = next(filter(None, (_difference(server.ask, tokenizer, case, lead) for case in cases)), None)
    except OSError as error:
        return console.warn(f"llama-server cannot run {file} ({first_line(error)}); a newer llama.cpp may")
    if difference:
        return console.warn(f"llama.cpp {difference}, so the model may answer otherwise there")
    console.row("check", f"llama.cpp gives training's layout and ids for {console.plural(len(cases), 'prompt')}")


def _loss(file: Path, text: Path, row: int) -> float:
    flags = f"-c {row} -b {row} --chunks {MOST_ROWS} --no-warmup --no-escape".split()
    command = ["llama-perplexity", "-m", str(file.absolute()), "-f", str(text.absolute()), *flags]
    output = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ).stdout
    if not (found := re.search(r"Final estimate: PPL = (\d+\.\d+)", output)):
        raise OSError(servers.reason(output))
    return log(float(found[1]))


def show_what_was_lost(file: Path, exact: Callable[[], Path], tokenizer: Any, text: str, context: int) -> None:
    """Report what quantizing has lost on this text. `exact` writes the same model in 16 bits, and gives its file."""
    if not shutil.which("llama-perplexity"):
        return
    count = len(tokenizer.encode(text[:100_000]))
    if count < FEWEST_TOKENS:
        return console.row("loss", "not measured, since the run's samples have too little held-out text; give --text")
    row = min(ROW, context, count * 9 // 20)  # it wants two whole rows, and scores the second half of each
    try:
        reference = exact()
        (held_out := reference.with_name("text.txt")).write_text(text[:100_000], encoding="utf-8", errors="replace")
        before, after = _loss(reference, held_out, row), _loss(file, held_out, row)
    except OSError as error:
        return console.warn(f"the loss that quantizing adds could not be measured ({first_line(error)})")
    scored = min(MOST_ROWS, count // row) * (row - row // 2 - 1)
    console.row("loss", f"{after:.4f}, and {before:.4f} in f16 ({after - before:+.4f}), on {scored:,} held-out tokens")

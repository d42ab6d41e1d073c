"""Check a conversion in the real programs: llama.cpp's prompts and what quantizing lost, and Ollama's replies."""

import re
import shutil
import subprocess
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import log
from os.path import commonprefix
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

from converting import servers, source
from converting.modelfile import Chatting
from converting.vocabulary import Vocabulary
from errors import UserError, first_line
from reading.fields import Chat, Message
from reading.sources import SAMPLES
from run_files import metrics_log
from system import console
from tokenizing.dialect import Dialect
from tokenizing.prompting import prompt_for
from tokenizing.template import plain_prompt

USUAL_PROMPT, MOST_PROMPTS = "Who are you?", 50
ROW, FEWEST_TOKENS, MOST_ROWS = 512, 32, 8  # of the text on which the loss is measured
NAME, CONTEXT, REPLY_TOKENS = "checked", 512, 12
MOST_SAMPLES = 2  # the most of the run's own prompts that Ollama is asked
CHOICES = 20  # how many of transformers' likeliest tokens are searched for Ollama's
# A wrong setting for positions shows only in a prompt of some length.
STORY = (
    "Ann left the harbour on Monday with 3 crates of pears, a red lamp and a letter for her uncle. "
    "The wind turned at noon, so she spent the night on an island, where a baker bought one crate. "
    "Tell me what she still had when she arrived."
)
PLAIN_PROMPTS = (USUAL_PROMPT, STORY)
# For the mean difference in a token's log-probability. On SmolLM2, 8 bits gave 0.05, and a wrong rope_theta 0.3.
TOLERANCE = 0.2
SKIP = "--skip-check writes the files all the same"
FIX = f"update Ollama, or give --llama-cpp a clone of llama.cpp; {SKIP}"

PROGRAMS = LLAMA_CPP, OLLAMA = "llama.cpp", "Ollama"

Faults = dict[str, str]  # by program, why it would answer otherwise than the model that was trained
Step = dict[str, Any]  # a token of Ollama's reply, as text, with its log-probability


def samples(model: Path) -> dict[str, str]:
    """The prompts that the run answered as it trained, each with how the held-out data goes on."""
    rows = (row for row in metrics_log.read_rows(model.resolve().parent / SAMPLES) if isinstance(row, dict))
    typed = partial(unicodedata.normalize, "NFC")  # as a keyboard gives it
    return {typed(str(row["prompt"])): str(row.get("expected") or "") for row in rows if row.get("prompt")}


def _conversations(prompts: list[str]) -> Iterator[list[Message]]:
    asked = [{"role": "user", "content": prompt} for prompt in prompts]
    yield from ([question] for question in asked)
    yield [{"role": "system", "content": prompts[0]}, asked[0], {"role": "assistant", "content": prompts[0]}, asked[-1]]


def _faults(ask: Callable[..., Any], tokenizer: Any, prompt: str | list[Message], lead: str) -> Faults:
    if isinstance(prompt, str):
        theirs, ids = prompt, plain_prompt(tokenizer, prompt)
    else:
        ours, theirs = prompt_for(Dialect(tokenizer), Chat(prompt)), ask("apply-template", messages=prompt)["prompt"]
        ids, bos = tokenizer.encode(ours, add_special_tokens=False), tokenizer.bos_token or ""
        ours, bare = ours.removeprefix(bos), theirs.removeprefix(lead).removeprefix(bos)  # the ids show if BOS is right
        if ours != bare:
            at = max(0, len(commonprefix([ours, bare])) - 12)
            return {LLAMA_CPP: f"lays out a prompt as {bare[at : at + 40]!r} where training has {ours[at : at + 40]!r}"}
    found = ask("tokenize", content=theirs, add_special=True)["tokens"]
    if found == ids:
        return {}
    at = len(commonprefix([found, ids]))
    now, then = (tokenizer.convert_ids_to_tokens(each[at : at + 4]) for each in (found, ids))
    fault = f"has the tokens {now} where training has {then}, from token {at + 1} of {theirs[:80]!r}"
    return dict.fromkeys(PROGRAMS, fault)  # Ollama reads the same vocabulary


def compare_prompts(file: Path, tokenizer: Any, prompts: list[str], words: Vocabulary) -> Faults:
    """Try the run's own prompts: by what is known of the programs' tokenizers, and then in llama.cpp itself."""
    prompts = prompts[:MOST_PROMPTS] or [USUAL_PROMPT]
    if fault := next(filter(None, (words.misreading(tokenizer, prompt) for prompt in prompts)), None):
        return dict.fromkeys(PROGRAMS, fault)
    if not shutil.which("llama-server"):
        console.row("check", "none, since llama.cpp's llama-server is not on the PATH")
        return {}
    cases: list[Any] = list(_conversations(prompts)) if tokenizer.chat_template else prompts
    try:
        with servers.llama_server(file) as server:
            faults = next(filter(None, (_faults(server.ask, tokenizer, case, words.lead) for case in cases)), {})
    except OSError as error:
        return {LLAMA_CPP: f"cannot run the file ({first_line(error)}), though a newer one may"}
    if not faults:
        console.row("check", f"llama.cpp gives training's layout and ids for {console.plural(len(cases), 'prompt')}")
    return faults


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
        return console.row("loss", "not measured, since the run's samples have too little text; give --text")
    row = min(ROW, context, count * 9 // 20)  # it wants two whole rows, and scores the second half of each
    try:
        with tempfile.TemporaryDirectory() as folder:  # not in gguf/, where a kill would leave the user's text
            (held_out := Path(folder, "text.txt")).write_text(text[:100_000], encoding="utf-8", errors="replace")
            before, after = _loss(exact(), held_out, row), _loss(file, held_out, row)
    except OSError as error:
        return console.row("loss", f"not measured, since llama-perplexity failed ({first_line(error)})")
    scored = min(MOST_ROWS, count // row) * (row - row // 2 - 1)
    console.row("loss", f"{after:.4f}, and {before:.4f} in f16 ({after - before:+.4f}), on {scored:,} tokens")


@dataclass(frozen=True)
class _Prompt:
    typed: str
    text: str  # laid out by the template, and without the BOS that Ollama adds
    ids: list[int]  # as in training


def compare_replies(modelfile: Path, folder: Path, chat: Chatting, words: Vocabulary) -> None:
    """Compare Ollama's replies with transformers'. It is an error if Ollama cannot run the model, or they differ."""
    config = source.load_config(folder)
    context = min(CONTEXT, getattr(config.get_text_config(), "max_position_embeddings", CONTEXT))
    typed = [*PLAIN_PROMPTS, *list(samples(folder))[:MOST_SAMPLES]]
    prompts = [_laid_out(chat, words, each) for each in typed]
    if not (prompts := [prompt for prompt in prompts if len(prompt.ids) + REPLY_TOKENS < context]):
        return console.row("check", f"none, since no prompt fits in a context of {context} tokens")
    try:
        with servers.ollama(modelfile.parent) as server:
            _create(server, modelfile)
            for prompt in prompts:
                _check_length(server, prompt)
            replies = [(prompt, _reply(server, prompt)) for prompt in prompts]
    except OSError as error:
        raise UserError(f"Ollama cannot run the model that it has imported ({first_line(error)}); {FIX}") from None
    try:
        lm = _load(folder, config)  # now that Ollama has given its memory back
        gaps = [gap for prompt, steps in replies for gap in _gaps(lm, chat, prompt.ids, steps)]
    except Exception as error:  # a family's own code can fail in any way
        raise UserError(f"transformers cannot run {folder} for the check ({first_line(error)}); {SKIP}") from None
    if not gaps:
        return console.row("check", "Ollama has training's prompts, and its replies no whole character to compare")
    mean = fmean(gaps)
    found = f"log-probabilities are {mean:.3f} from transformers' on average, over {console.plural(len(gaps), 'token')}"
    if not mean <= TOLERANCE:
        raise UserError(f"the model that Ollama has imported answers wrongly: its {found}; {FIX}")
    console.row("check", f"in Ollama's greedy replies, {found}")


def _laid_out(chat: Chatting, words: Vocabulary, typed: str) -> _Prompt:
    if not chat.layout:
        return _Prompt(typed, typed, plain_prompt(chat.tokenizer, typed))
    text = prompt_for(Dialect(chat.tokenizer), Chat([{"role": "user", "content": typed}]))
    ids = chat.tokenizer.encode(text, add_special_tokens=False)
    return _Prompt(typed, words.lead + text.removeprefix(words.bos), ids)


def _create(server: servers.Server, modelfile: Path) -> None:
    command = ["ollama", "create", NAME, "-f", str(modelfile.absolute())]
    done = subprocess.run(command, env=server.environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(servers.reason(done.stderr))


def _ask(server: servers.Server, path: str, tokens: int, **request: Any) -> Any:
    """Ask for a greedy reply on the CPU, since a card may be training, or serving the user's own Ollama."""
    options = {"num_gpu": 0, "num_thread": torch.get_num_threads(), "num_ctx": CONTEXT}
    options |= {"temperature": 0, "num_predict": tokens}
    return server.ask(path, model=NAME, stream=False, options=options, **request)


def _check_length(server: servers.Server, prompt: _Prompt) -> None:
    """Compare the number of a prompt's tokens. Ollama shows no ids, but a wrong template or tokenizer changes it."""
    count = _ask(server, "api/chat", 1, messages=[{"role": "user", "content": prompt.typed}]).get("prompt_eval_count")
    if count != len(prompt.ids):
        found = f"Ollama makes {count} tokens of {prompt.typed[:40]!r}, where training has {len(prompt.ids)}"
        raise UserError(f"{found}, so it has another template or tokenizer; {FIX}")


def _reply(server: servers.Server, prompt: _Prompt) -> list[Step]:
    """Get Ollama's reply in raw mode, so that its parser of reasoning holds no token back."""
    reply = _ask(server, "api/generate", REPLY_TOKENS, prompt=prompt.text, raw=True, logprobs=True)
    return list(reply.get("logprobs", []))


def _load(folder: Path, config: Any) -> Any:
    """Load the model in the files' own dtype, so that the weights stay memory-mapped."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    transformers.logging.disable_progress_bar()
    lm = auto.from_pretrained(folder, dtype="auto", trust_remote_code=False)
    lm.generation_config = transformers.GenerationConfig()  # a model's own may sample, or penalize repeats
    return lm


def _spelt(tokenizer: Any, token: int) -> str:
    """Decode a token after a letter, since some tokenizers drop the space that begins a text."""
    letter = tokenizer.encode("a", add_special_tokens=False)
    before, whole = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (letter, [*letter, token]))
    return str(whole.removeprefix(before))


@torch.no_grad()
def _gaps(lm: Any, chat: Chatting, ids: list[int], steps: list[Step]) -> list[float]:
    """Measure how far each of Ollama's log-probabilities is from transformers', until the two replies differ."""
    if not steps:  # Ollama has stopped at once, and does not say how likely that was
        chances = lm(torch.tensor([ids])).logits[0, -1].float().log_softmax(-1)
        return [(chances.max() - chances[chat.stops].max()).item()]
    own = lm.generate(torch.tensor([ids]), max_new_tokens=len(steps), output_logits=True, return_dict_in_generate=True)
    gaps = []
    for step, logits in zip(steps, own.logits, strict=False):
        chances, choices = logits[0].float().log_softmax(-1).topk(CHOICES)
        spelt = [_spelt(chat.tokenizer, choice) for choice in choices.tolist()]
        if "\ufffd" in spelt[0]:  # Ollama may leave out a token that is only a part of a character
            break
        rank = spelt.index(step["token"]) if step["token"] in spelt else CHOICES - 1
        gaps.append(abs(step["logprob"] - chances[rank].item()))
        if rank:
            break
    return gaps

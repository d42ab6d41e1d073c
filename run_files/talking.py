"""generate.py's conversation and its answers to a file, and how a reply's tokens become text there and in a run."""

import json
import secrets
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm

from errors import UserError, first_line
from modeling import architecture, placement
from modeling.drawing import Drawing
from modeling.sampling import Request, Sampler, Watch
from reading.fields import Chat
from run_files import stored_run, trained_model
from run_files.trained_model import Speaker
from system import console, hardware
from tokenizing.dialect import Dialect
from tokenizing.markers import Thoughts, any_of
from tokenizing.prompting import prompt_for
from tokenizing.template import opening, plain_prompt

Messages = list[dict[str, str]]
LINES_AT_ONCE = 2048  # of --prompts; their answers are printed before the next are begun


def fitted(config: Any, tokenizer: Any, ids: list[int], limit: int) -> Request:
    """Ask for up to `limit` new tokens. A prompt too long for the context loses its beginning, but not BOS."""
    if context := architecture.context(config):
        room, bos = max(context - limit, context // 2, 1), opening(tokenizer)
        kept = len(bos) if ids[: len(bos)] == bos and len(bos) < room else 0
        ids = ids[:kept] + ids[kept:][kept - room :]
        limit = max(1, min(limit, context - len(ids)))
    return Request(ids or [tokenizer.eos_token_id], limit)


def sample(lm: Any, tokenizer: Any, prompt: str) -> str:
    """Continue the demo's prompt. It is greedy, so that only training can change the answer."""
    request = fitted(lm.config, tokenizer, plain_prompt(tokenizer, prompt), 32)
    drawing = Drawing(processors=[transformers.NoRepeatNGramLogitsProcessor(4)])
    (reply,) = Sampler(lm.eval(), lm.device).generate([request], stored_run.end_ids(lm.generation_config), drawing)
    lm.train()
    return prompt + str(tokenizer.decode(reply, skip_special_tokens=True))


def text_of(tokenizer: Any, ends: Collection[int], reply: list[int]) -> str:
    """A reply with any reasoning, but without its end or other special tokens."""
    return str(tokenizer.decode([token for token in reply if token not in ends], skip_special_tokens=True))


class ReplyReader:
    """Parts a reply into its reasoning and its answer, both without special tokens."""

    def __init__(self, tokenizer: Any, ends: Collection[int], is_chat: bool) -> None:
        added = tokenizer.added_tokens_decoder.items()
        self.markers = any_of(token.content for number, token in added if token.special or number in ends)
        self.tokenizer, self.ends, self.thoughts = tokenizer, ends, Thoughts(Dialect(tokenizer)) if is_chat else None

    def split(self, prompt: str, reply: str, is_whole: bool = True) -> tuple[str, str]:
        """`reply` must still have its special tokens, since some of them end the reasoning."""
        parts = self.thoughts.split(reply, self.thoughts.is_open(prompt), is_whole) if self.thoughts else ("", reply)
        return self.markers.sub("", parts[0]), self.markers.sub("", parts[1])

    def fields(self, request: Request, reply: list[int], side: str = "") -> dict[str, str]:
        """A whole reply's `answer`, and its `reasoning` if it has any. `side` goes before those names."""
        said = [token for token in reply if token not in self.ends]
        reasoning, answer = self.split(self.tokenizer.decode(request.ids[-16:]), self.tokenizer.decode(said))
        return {f"{side}answer": answer} | ({f"{side}reasoning": reasoning} if reasoning else {})


class Streamer(transformers.TextStreamer):
    """Prints the answer as it comes, and the reasoning apart from it, on stderr."""

    def __init__(self, reader: ReplyReader, prompt: str) -> None:
        super().__init__(reader.tokenizer)
        self.reader, self.prompt = reader, prompt
        self.reply = self.reasoning = self.answer = ""

    def watch(self, number: int, tokens: list[int], has_ended: bool) -> None:
        self.put(torch.tensor([token for token in tokens if token not in self.reader.ends], dtype=torch.long))
        if has_ended:
            self.end()

    def _is_chinese_char(self, code: int) -> bool:
        return code >= 0x3000 and code != 0xFFFD  # kana too: Japanese has no spaces to wait for

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.reply += text
        reasoning, answer = self.reader.split(self.prompt, self.reply, is_whole=stream_end)
        has_ended = reasoning and not self.answer and (answer or stream_end)
        console.stream(reasoning[len(self.reasoning) :] + "\n\n" * bool(has_ended), aside=True)
        console.stream(answer[len(self.answer) :] + "\n" * stream_end)
        self.reasoning, self.answer = reasoning, answer


class _Voice:
    """A model that answers with generate.py's flags: its system message, temperature, seed and limit of tokens."""

    def __init__(self, speaker: Speaker, args: Any, seed: int) -> None:
        self.speaker, self.tokenizer, self.args, self.seed = speaker, speaker.tokenizer, args, seed
        self.is_chat = bool(self.tokenizer.chat_template) and not args.raw
        self.dialect = Dialect(self.tokenizer) if self.is_chat else None
        self.sampler = Sampler(speaker.lm, speaker.lm.device)
        self.start: Messages = [{"role": "system", "content": args.system}] if args.system else []

    def request(self, messages: Messages, number: int) -> Request:
        """Make the sampler's request for the line with that number, which with the seed decides the random draws."""
        start, text = opening(self.tokenizer), messages[-1]["content"]
        if self.dialect:
            try:
                start, text = [], prompt_for(self.dialect, Chat(messages))
            except Exception as error:  # a template raises what it likes
                fix = "drop --system" if self.args.system else "add --raw"
                raise UserError(f"the chat template refuses this conversation ({first_line(error)}); {fix}") from None
        ids = start + self.tokenizer.encode(text, add_special_tokens=False)
        request = fitted(self.speaker.lm.config, self.tokenizer, ids, self.args.max_new_tokens)
        return replace(request, key=(self.seed, number))

    @contextmanager
    def speaking(self) -> Iterator[ReplyReader]:
        try:
            with self.speaker.turn(), torch.inference_mode():  # it is quicker, but only for a model that will not train
                yield ReplyReader(self.tokenizer, stored_run.end_ids(self.speaker.lm.generation_config), self.is_chat)
        except torch.OutOfMemoryError:
            raise UserError("the card ran out of memory; start a shorter conversation, or use --device cpu") from None

    def write(self, requests: list[Request], reader: ReplyReader, watch: Watch) -> list[list[int]]:
        drawing = Drawing.for_chatting(self.speaker.lm.generation_config, self.args.temperature)
        return self.sampler.generate(requests, reader.ends, drawing, watch)

    def answer_aloud(self, messages: Messages, number: int) -> dict[str, str]:
        """Print the reply to the last message as it comes, and return it as a message."""
        request = self.request(messages, number)
        console.stream("" if self.is_chat else messages[-1]["content"])
        with self.speaking() as reader:
            streamer = Streamer(reader, self.tokenizer.decode(request.ids[-16:]))
            self.write([request], reader, streamer.watch)
        return {"role": "assistant", "content": streamer.answer, "reasoning_content": streamer.reasoning}

    def answer_each(self, lines: list[str], first: int, side: str, watch: Watch) -> list[dict[str, str]]:
        asked = [[*self.start, {"role": "user", "content": line}] for line in lines]
        requests = [self.request(messages, number) for number, messages in enumerate(asked, first)]
        with self.speaking() as reader:
            replies = self.write(requests, reader, watch)
        return [reader.fields(request, reply, side) for request, reply in zip(requests, replies, strict=True)]


def _voices(args: Any, is_on_the_hub: bool) -> dict[str, _Voice]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hardware.count_cards(args.device)  # it may refuse, and it must come before any library starts ROCm
    name = Path(args.run)
    stored = stored_run.Stored(name, name, {}) if is_on_the_hub else stored_run.find(name, args.compare)
    speakers = trained_model.load(stored, args.device, args.trust_remote_code, args.compare, args.base_model)
    seed = secrets.randbits(64) if args.seed is None else args.seed
    return {name: _Voice(speaker, args, seed) for name, speaker in speakers.items()}


def typed_lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else ""):
                yield line


def converse(args: Any, is_on_the_hub: bool) -> None:
    """Answer --prompt, or else each line that is typed. `args` has generate.py's flags."""
    voices = _voices(args, is_on_the_hub)
    conversations = {name: list(voice.start) for name, voice in voices.items()}
    for number, line in enumerate(typed_lines() if args.prompt is None else [args.prompt]):
        for name, messages in conversations.items():
            console.stream(f"[{name}]\n" if args.compare else "")
            messages.append({"role": "user", "content": line})
            messages.append(voices[name].answer_aloud(messages, number))


def answer_lines(args: Any, is_on_the_hub: bool, lines: list[str]) -> None:
    """Answer each line by itself, and print a line of JSON for each, in their order."""
    voices = _voices(args, is_on_the_hub)
    if len(lines) > 1:
        for voice in voices.values():
            placement.widen_on_a_cpu(voice.speaker.lm)
    with tqdm(desc="answering", total=len(lines) * len(voices), unit="prompt", leave=False, disable=None) as bar:
        for first in range(0, len(lines), LINES_AT_ONCE):
            some = lines[first : first + LINES_AT_ONCE]
            rows = [{"prompt": line} for line in some]
            for name, voice in reversed(voices.items()):
                found = voice.answer_each(some, first, "base_" * (name == "base"), lambda *seen: bar.update(seen[2]))
                rows = [row | fields for row, fields in zip(rows, found, strict=True)]
            bar.clear()
            console.stream("".join(_json_line(row) for row in rows))


def _json_line(row: dict[str, str]) -> str:
    """Format a row as JSON, with \\u escapes for control characters and for what the terminal cannot show."""
    text = json.dumps(row, ensure_ascii="utf" not in (sys.stdout.encoding or "utf").lower())
    return console.UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"

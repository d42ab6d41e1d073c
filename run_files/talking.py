"""A model's answers: streamed in generate.py's conversation, and whole for the demo's samples."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers

from errors import UserError, first_line
from modeling import architecture
from reading.fields import Chat
from run_files import stored_run, trained_model
from run_files.trained_model import Speaker
from system import console, hardware
from tokenizing.dialect import Dialect
from tokenizing.markers import Thoughts, any_of
from tokenizing.prompting import prompt_for
from tokenizing.template import opening


def write(lm: Any, tokenizer: Any, ids: list[int], limit: int, temperature: float, **options: Any) -> str:
    """Generate up to `limit` new tokens. A prompt too long for the context loses its beginning, but not BOS."""
    if context := architecture.context(lm.config):
        room, bos = max(context - limit, context // 2, 1), opening(tokenizer)
        kept = len(bos) if ids[: len(bos)] == bos and len(bos) < room else 0
        ids = ids[:kept] + ids[kept:][kept - room :]
        limit = max(1, min(limit, context - len(ids)))
    inputs = torch.tensor([ids or [tokenizer.eos_token_id]], device=lm.device)
    warm = {"do_sample": True, "temperature": temperature, "top_p": 0.95}
    sampling = warm if temperature > 1e-6 else {"do_sample": False}  # any colder, and the logits could overflow
    output = lm.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=limit,
        pad_token_id=tokenizer.eos_token_id,
        **sampling,
        **options,
    )
    return str(tokenizer.decode(output[0, inputs.shape[1] :], skip_special_tokens=True))


def sample(lm: Any, tokenizer: Any, prompt: str) -> str:
    """Continue the demo's prompt. It is greedy, so that only training can change the answer."""
    lm.eval()
    with torch.compiler.set_stance("force_eager"):
        text = write(
            lm,
            tokenizer,
            opening(tokenizer) + tokenizer.encode(prompt, add_special_tokens=False),
            32,
            0,
            no_repeat_ngram_size=4,
        )
    lm.train()
    return prompt + text


def typed_lines() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else ""):
                yield line


class Streamer(transformers.TextStreamer):
    def _is_chinese_char(self, code: int) -> bool:
        return code >= 0x3000 and code != 0xFFFD  # kana too: Japanese has no spaces to wait for

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        console.stream(text + "\n" * stream_end)


class _ChatStreamer(Streamer):
    """Prints the answer as it comes, and the reasoning apart from it, on stderr."""

    def __init__(self, speaker: Speaker, thoughts: Thoughts, prompt: str) -> None:
        super().__init__(speaker.tokenizer, skip_prompt=True)  # special tokens stay, since some end the reasoning
        ends = stored_run.end_ids(speaker.lm.generation_config)
        added = speaker.tokenizer.added_tokens_decoder.items()
        self.markers = any_of(token.content for number, token in added if token.special or number in ends)
        self.thoughts, self.is_open = thoughts, thoughts.is_open(prompt)
        self.reply = self.reasoning = self.answer = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.reply += text
        parts = self.thoughts.split(self.reply, self.is_open, is_whole=stream_end)
        reasoning, answer = (self.markers.sub("", part) for part in parts)
        has_ended = reasoning and not self.answer and (answer or stream_end)
        console.stream(reasoning[len(self.reasoning) :] + "\n\n" * bool(has_ended), aside=True)
        console.stream(answer[len(self.answer) :] + "\n" * stream_end)
        self.reasoning, self.answer = reasoning, answer


def _answer(speaker: Speaker, messages: list[dict[str, str]], args: Any) -> dict[str, str]:
    """Print the reply to the last message as it comes, and return it as a message."""
    tokenizer, line = speaker.tokenizer, messages[-1]["content"]
    if args.raw or not tokenizer.chat_template:
        console.stream(line)
        ids = opening(tokenizer) + tokenizer.encode(line, add_special_tokens=False)
        _stream(speaker, ids, Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True), args)
        return {}
    dialect = Dialect(tokenizer)
    try:
        prompt = prompt_for(dialect, Chat(messages))
    except Exception as error:  # a template raises what it likes
        fix = "drop --system" if args.system else "add --raw"
        raise UserError(f"the chat template refuses this conversation ({first_line(error)}); {fix}") from None
    streamer = _ChatStreamer(speaker, Thoughts(dialect), prompt)
    _stream(speaker, tokenizer.encode(prompt, add_special_tokens=False), streamer, args)
    return {"role": "assistant", "content": streamer.answer, "reasoning_content": streamer.reasoning}


def _stream(speaker: Speaker, ids: list[int], streamer: Streamer, args: Any) -> None:
    try:
        with speaker.turn():
            write(speaker.lm, speaker.tokenizer, ids, args.max_new_tokens, args.temperature, streamer=streamer)
    except torch.OutOfMemoryError:
        raise UserError("the card ran out of memory; start a shorter conversation, or use --device cpu") from None


def converse(args: Any) -> None:
    """Answer --prompt, or else each line that is typed. `args` has generate.py's flags."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hardware.count_cards(args.device)  # it may refuse, and it must come before any library starts ROCm
    stored = stored_run.find(args.run, args.compare)
    speakers = trained_model.load(stored, args.device, args.trust_remote_code, args.compare, args.base_model)
    torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    conversations = {name: [{"role": "system", "content": args.system}] if args.system else [] for name in speakers}
    for line in typed_lines() if args.prompt is None else [args.prompt]:
        for name, messages in conversations.items():
            console.stream(f"[{name}]\n" if args.compare else "")
            messages.append({"role": "user", "content": line})
            messages.append(_answer(speakers[name], messages, args))

"""What llama.cpp and Ollama need to hold a conversation as training did: the template, and where a reply stops."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converting import modelfile, source
from tokenizing import prompting
from tokenizing.dialect import Dialect
from tokenizing.thoughts import Thoughts

REPLY = 200  # tokens, as in generate.py, for a model that only continues text
# llama.cpp switches thinking on wherever it can, but this model was trained with it off.
_THINKING_STAYS_OFF = "{% set enable_thinking = false %}{% set thinking = false %}\n"
_NO_DATE = "{% set date_string = not_given %}\n"  # llama.cpp passes today's date under this name; training passes none


@dataclass(frozen=True)
class Chatting:
    tokenizer: Any
    stops: list[int]
    layout: modelfile.Layout | None  # None for a model that only continues text
    reply: int

    @property
    def example(self) -> str | None:
        return self.layout.spell("", ["a"] * 3) if self.layout else None

    def jinja(self, lead: str = "") -> str:
        stays_off = Thoughts(Dialect(self.tokenizer)).off_by_default
        own = str(self.tokenizer.get_chat_template())
        return _THINKING_STAYS_OFF * stays_off + _NO_DATE * ("date_string" in own) + lead + own

    def modelfile(self, file: str, bos: str, lead: str = "") -> str:
        go, more = modelfile.with_thinking(self.tokenizer, self.layout, bos, lead) if self.layout else (None, [])
        ends = [token.content for number, token in self.tokenizer.added_tokens_decoder.items() if number in self.stops]
        return modelfile.contents(file, go, ends, self.reply) + "".join(f"{line}\n" for line in more)


def load(folder: Path, context: int | None, base: str | None = None) -> Chatting:
    """Read how a model is prompted. `base` has the tokenizer of an adapter that came without one."""
    own = base is None or (folder / "tokenizer_config.json").exists()
    tokenizer = source.load_tokenizer(folder if own else Path(str(base)))
    stops = source.stop_ids(folder, tokenizer)
    prompting.prepare_for_use(tokenizer, stops)  # for a model that an earlier release or another program wrote
    layout = modelfile.layout_of(tokenizer) if tokenizer.chat_template else None
    return Chatting(tokenizer, stops, layout, min(REPLY, (context or 2 * REPLY) // 2))

"""Talk to a trained model.

    python generate.py runs/gpt2-book --prompt "Once upon a time"   one answer
    python generate.py runs/gpt2-book                               a line at a time, until Ctrl-D

A model with a chat template holds a conversation; any other continues your text.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

import config
from errors import UserError, first_line
from modeling import architecture, lora, vocabulary
from running import checked
from runtime import console, storage
from tokenizing.template import opening
from tokenizing.tokenizer import load_tokenizer


def write(lm: Any, tokenizer: Any, ids: list[int], limit: int, temperature: float, **options: Any) -> str:
    """Up to `limit` new tokens. A prompt too long for the context loses its beginning, but not BOS."""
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
    """The demo's before and after: greedy, so that only training can change it."""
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


def make_parser() -> config.Parser:
    parser = config.Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("run", metavar="RUN_DIR", help="a run's folder, or a model's")
    parser.add_argument("--prompt", help="answer this and exit (default: read lines)")
    parser.add_argument("--system", help="a system message, for a chat (default: none)")
    parser.add_argument("--raw", action="store_true", help="continue the text, even if there is a chat template")
    parser.add_argument("--max-new-tokens", type=config.COUNT, default=200, metavar="N", help="(default: 200)")
    parser.add_argument("--temperature", type=config.NON_NEGATIVE, default=0.7, help="0 is greedy (default: 0.7)")
    parser.add_argument("--seed", type=config.WHOLE, help="(default: a new one each time)")
    parser.add_argument("--device", choices=["auto", "cuda", "mps", "cpu"], default="auto", help="(default: auto)")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model run its own Python code")
    return parser


def load(args: Any) -> tuple[Any, Any]:
    places = [Path(args.run) / "model", Path(args.run), Path(args.run) / "adapter"]
    checked.model(next((path for path in places if storage.ours(path)), places[1]))
    folder = next(
        (path for path in places if (path / "config.json").exists() or config.adapter_settings(str(path))), None
    )
    if folder is None:
        raise UserError(f"there is no model in {args.run}; a run writes model/ when it finishes or is stopped")
    best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    cfg = config.Config(model=str(folder), trust_remote_code=args.trust_remote_code, lora=1)
    options = {"trust_remote_code": args.trust_remote_code}
    try:
        settings, tokenizer = transformers.AutoConfig.from_pretrained(cfg.base, **options), load_tokenizer(cfg)
        lm: Any = architecture.auto_class(cfg, settings).from_pretrained(
            cfg.base, **architecture.options(cfg, settings)
        )
        if cfg.base != cfg.model:  # --skip-merge left only the adapter
            if (rows := vocabulary.rows_needed(cfg, tokenizer, 0)) > settings.get_text_config().vocab_size:
                lm.resize_token_embeddings(rows, mean_resizing=False)  # the adapter has the new rows
            lm = lora.read(lm, folder).eval()
            with suppress(OSError):
                lm.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return lm.to(best if args.device == "auto" else args.device), tokenizer
    except Exception as error:  # each file format and device has exceptions of its own
        raise UserError(f"cannot load {folder} ({first_line(error)}); check it, or try --device cpu") from None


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


def main() -> None:
    args = make_parser().parse_args(config.hyphenate(sys.argv[1:]))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lm, tokenizer = load(args)
    torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    chats = tokenizer.chat_template and not args.raw
    messages = [{"role": "system", "content": args.system}] if args.system else []
    for line in typed_lines() if args.prompt is None else [args.prompt]:
        messages.append({"role": "user", "content": line})
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) if chats else line
        console.stream("" if chats else line)
        # As in training: a template writes BOS itself.
        ids = ([] if chats else opening(tokenizer)) + tokenizer.encode(text, add_special_tokens=False)
        streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        reply = write(lm, tokenizer, ids, args.max_new_tokens, args.temperature, streamer=streamer)
        messages.append({"role": "assistant", "content": reply})


if __name__ == "__main__":
    console.make_safe()
    try:
        main()
    except UserError as error:
        console.show_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)

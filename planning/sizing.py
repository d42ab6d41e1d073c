"""--from-scratch --size 10M: from one number and the text, every flag of a new model that the user has not given.

The start-up asks three times, as it learns more: before the text is read, with the tokenizer, and with the rows. Each
answer goes into `flags`, unless that flag is set already.
`bench/run.py size-rules` tries each rule against its neighbours.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

import optim
from checkpoint import Saved
from config import SIZED, Config, ModelSpec
from corpus import Corpus
from errors import UserError
from flags import command_line, flag_file
from modeling import architecture, building
from modeling.derived import Derived
from planning import mixing
from running import identity
from system import console
from tokenizing import tokens
from tokenizing.rows import Rows
from tokenizing.tokenizer import from_json

ASPECT = 32  # the width, over the number of layers
TABLES = 0.25  # the most of the parameters that the embedding and the head should take
BYTES_A_TOKEN = 250  # of text for each token of the vocabulary, so that most are seen often enough to be learnt
TOKENS_A_PARAMETER, MOST_EPOCHS = 20, 4  # Hoffmann et al., and Muennighoff et al.: later epochs teach little
MOST_A_TOKEN = 10  # parameters for each token of the text, beyond which more are of no use
# The run on which the batch and the rate were tuned first. The rules scale them from here.
TUNED_TOKENS, TUNED_BATCH, TUNED_WIDTH, TUNED_LR = 1_536_000, 1536, 128, 1.2e-2
MUON_BETA2 = 0.97
Flags = dict[str, Any]  # those that have a value so far, by their names in Config


def _fill(flags: Flags, **values: Any) -> None:
    for name, value in values.items():
        flags.setdefault(name, value)


def _has_a_length(flags: Flags) -> bool:
    return bool(flags.get("epochs") or flags.get("max_steps"))


def _usual_width(parameters: float) -> float:
    """The width of a usually shaped model of this size. A block has about 12 x width^2 parameters."""
    return float((ASPECT * parameters / 12) ** (1 / 3))


def _tokenizer(cfg: Config, size: int, corpora: list[Corpus]) -> str:
    """BPE, as large as the model and the text can afford. If that is too small for the text's own letters, `char`.

    Japanese has thousands of them, and a model that has to spell most in bytes learns less.
    """
    affordable = size / (2 * _usual_width(size))  # with no parameter left for the blocks
    vocabulary = max(320, 64 * int(min(TABLES * affordable, corpora[0].size / BYTES_A_TOKEN, 32_768) / 64))
    if vocabulary < 8192 and not cfg.chat_template:
        letters = len(from_json(tokens.trained_tokenizer("char", corpora)))
        if vocabulary / 2 < letters < affordable:
            return "char"
    return f"bpe:{vocabulary}"


def before_reading(
    cfg: Config, flags: Flags, corpora: list[Corpus], saved: Saved | None, from_rank_0: Callable[..., Any]
) -> None:
    """Choose the tokenizer, the length of a row and the optimizer. A resumed run keeps all that it began with."""
    if not cfg.size:
        return
    if saved and (old := identity.saved_settings(saved))["size"]:
        names = [*SIZED, *([] if _has_a_length(flags) else ["max_steps", "epochs"])]
        return _fill(flags, **command_line.frozen({name: old[name] for name in names}))
    size, has_chats = cfg.size, from_rank_0(lambda: mixing.has_chats(corpora[0]))
    seq_len = min(1024, max(64, 2 ** round(math.log2(_usual_width(size)))))
    _fill(
        flags,
        # Another PC may have the same text in another encoding, and so in more bytes.
        tokenizer=cfg.tokenizer or from_rank_0(lambda: _tokenizer(cfg, size, corpora)),
        seq_len=1024 if has_chats else seq_len,  # a chat model needs room for a conversation
        optimizer="muon" if cfg.allows_muon else "adamw",
        schedule="linear",
        min_lr=0.0,
        betas=(0.9, 0.99),
    )


def choose_shape(flags: Flags, original: Any, tokenizer: Any) -> None:
    """Choose the depth and the width, and an MLP that takes up the parameters that are left."""
    if not (spec := ModelSpec.of(flags)).size:
        return
    size, vocabulary = spec.size, len(tokenizer)
    head_size = 16 if size < 2_000_000 else 32 if size < 8_000_000 else 64
    step = math.lcm(head_size, 2 * (spec.heads or 1))

    def for_the_blocks(width: int) -> int:
        return size - 2 * vocabulary * width

    def misfit(width: int) -> float:
        return abs(math.log(for_the_blocks(width) / (12 * width**2 * (spec.layers or max(2, width / ASPECT)))))

    widths = [spec.width] if spec.width else range(2 * step if not spec.heads else step, 8192, step)
    if not (widths := [width for width in widths if for_the_blocks(width) >= 10 * width**2]):
        raise UserError(
            f"--size {size:,} leaves no room for a layer beside the embedding of {vocabulary:,} tokens; "
            f"raise it, or {'lower --width' if spec.width else 'give a smaller --tokenizer'}"
        )
    width = min(widths, key=misfit)
    layers = max(1, round(for_the_blocks(width) / (12 * width**2)))
    # Rotary positions need heads of an even size.
    heads = next((count for count in range(width // head_size, 1, -1) if width % (2 * count) == 0), 1)
    _fill(flags, width=width, layers=layers, heads=heads)
    if not spec.mlp_width:
        flags["mlp_width"] = _mlp_width(flags, original, tokenizer, size, width)


def _mlp_width(flags: Flags, original: Any, tokenizer: Any, size: int, width: int) -> int:
    """Find the MLP's width by building the model and counting its parameters, since it may have any architecture."""

    def parameters(mlp_width: int) -> int:
        spec = ModelSpec.of(flags | {"mlp_width": mlp_width})
        config = architecture.configure(spec, original, tokenizer)
        return sum(p.numel() for p in building.meta_model(spec, config, torch.float32, Derived()).parameters())

    narrow, wide = parameters(width), parameters(2 * width)
    if narrow > size:
        console.warn(f"the model has {narrow:,} parameters, more than --size; lower --layers, or drop --model")
    fitting = width * min(6, max(1, 1 + (size - narrow) / max(1, wide - narrow)))
    multiple = 32 if width >= 256 else 8  # llama.cpp quantizes blocks of 32
    return multiple * max(1, int(fitting / multiple))


def choose_training(cfg: Config, flags: Flags, train: Rows) -> None:
    """Choose the run's length, the batch size and the optimizer's settings."""
    if not cfg.size:
        return
    an_epoch, a_row = int(train.lengths.sum()), float(train.lengths.mean())
    epochs = min(MOST_EPOCHS, max(1, round(TOKENS_A_PARAMETER * cfg.size / an_epoch)))
    if not _has_a_length(flags):
        flags["epochs"] = epochs
    budget = an_epoch * (epochs if flags.get("epochs") == "auto" else flags.get("epochs") or 0)
    # The best batch grows with the run's tokens to the power of 0.6, and so with its steps to the power of 1.5.
    growth = ((budget or an_epoch * epochs) / TUNED_TOKENS) ** 0.6
    if not budget:
        growth = min(growth, (flags["max_steps"] * TUNED_BATCH / TUNED_TOKENS) ** 1.5)
    _fill(flags, batch_size=max(2, round(min(len(train), min(2**19, TUNED_BATCH * growth) / a_row))))
    batch = flags["batch_size"]
    steps = math.ceil(budget / a_row / batch) if budget else flags["max_steps"]
    # Each further pass over the same text invites more learning by heart, and weight decay works against that.
    passes = min(MOST_EPOCHS, max(1, steps * batch / len(train)))
    _fill(flags, warmup_steps=steps // 40, weight_decay=round(0.1 + 0.375 * math.log2(passes), 2))
    if flags["optimizer"] == "muon":
        lr = TUNED_LR * (TUNED_WIDTH / flags["width"]) ** 0.75
        # A short run cannot afford a long memory of its gradients.
        _fill(flags, momentum=round(min(0.95, max(0.7, 1 - 7 / steps**0.5)), 2), muon_beta2=MUON_BETA2)
    else:
        lr = optim.default_lr(cfg, flags["width"])
    _fill(flags, lr=float(f"{lr:.2g}"))


def show(cfg: Config, epochs: float | str | None, train: Rows) -> None:
    """Print the flags that --size has chosen. `epochs` comes apart, since `cfg` has it converted to steps."""
    if cfg.size:
        length = {"epochs": epochs} if epochs else {"max_steps": cfg.max_steps}
        unused = () if cfg.optimizer == "muon" else ("momentum", "muon_beta2")
        names = [name for name in ("model", *SIZED) if name not in unused]
        words = flag_file.words_of({name: getattr(cfg, name) for name in names} | length)
        console.row("size", f"as if by {console.command(*words)}; give any of these to change it")
        if cfg.size > MOST_A_TOKEN * (count := int(train.lengths.sum())):
            console.row("hint", f"{count:,} tokens are few for this size; a smaller --size learns as much, and sooner")

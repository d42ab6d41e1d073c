"""The cards that --cards knows by name, with NVIDIA's figures for the desktop models."""

import argparse
import re
from typing import NamedTuple

from flags.arguments import POSITIVE


class Model(NamedTuple):
    memory: int  # GB, of the most common variant
    bandwidth: int  # GB a second
    products: float  # dense TFLOPS in 16 bits with sums in 32, which is half of the advertised rate


# fmt: off
MODELS = {name: Model(*figures) for name, figures in {
    "2060": (6, 336, 25.8), "2060super": (8, 448, 28.7), "2070": (8, 448, 29.9), "2070super": (8, 448, 36.3),
    "2080": (8, 448, 40.3), "2080super": (8, 496, 44.6), "2080ti": (11, 616, 53.8),
    "3050": (8, 224, 18.2), "3060": (12, 360, 25.5), "3060ti": (8, 448, 32.4), "3070": (8, 448, 40.6),
    "3070ti": (8, 608, 43.5), "3080": (10, 760, 59.5), "3080ti": (12, 912, 68.2), "3090": (24, 936, 71.2),
    "3090ti": (24, 1008, 80.0),
    "4060": (8, 272, 30.2), "4060ti": (8, 288, 44.1), "4070": (12, 504, 58.3), "4070super": (12, 504, 71.0),
    "4070ti": (12, 504, 80.2), "4070tisuper": (16, 672, 88.2), "4080": (16, 717, 97.5), "4080super": (16, 736, 104.4),
    "4090": (24, 1008, 165.2),
    "5050": (8, 320, 26.3), "5060": (8, 448, 38.4), "5060ti": (8, 448, 47.4), "5070": (12, 672, 61.7),
    "5070ti": (16, 896, 87.9), "5080": (16, 960, 112.6), "5090": (32, 1792, 209.5),
}.items()}
# fmt: on
TYPICAL = "3090"  # lends its speed to a card of which only the size is given


class NamedCard(float):
    """A size in GB that remembers its card, so that `cards` stays the tuple of sizes that scripts know."""

    name: str

    def __str__(self) -> str:
        return self.name if self == MODELS[self.name].memory else f"{self.name}:{self:g}"


def _card(word: str) -> float:
    name, colon, memory = re.sub(r"geforce|rtx|[ _]|(?<!e)-", "", word.lower()).partition(":")
    if name in MODELS:
        card = NamedCard(POSITIVE(memory) if colon else MODELS[name].memory)
        card.name = name
        return card
    if colon or re.fullmatch(r"[a-z].*|\d{4}([a-z][a-z]+)?", name):
        raise argparse.ArgumentTypeError(f"knows no card {word!r}; give its size in GB, or one of {', '.join(MODELS)}")
    return float(POSITIVE(word))


def names_or_sizes(text: str) -> tuple[float, ...]:
    return tuple(map(_card, text.split(",")))


def model_of(card: float) -> Model:
    return MODELS[getattr(card, "name", TYPICAL)]


def has_bf16(card: float) -> bool:
    return not getattr(card, "name", TYPICAL).startswith("20")


def describe(card: float) -> str:
    if not isinstance(card, NamedCard):
        return f"{card:g} GB"
    return f"RTX {card.name.replace('ti', ' Ti').replace('super', ' Super')} ({card:g} GB)"

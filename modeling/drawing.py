"""From logits to the next token: the likeliest, or a random draw that is the same in any batch and on any device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
import transformers
from torch import Tensor

from system.hardware import send

COLDEST = 1e-6  # below this temperature, the logits could overflow


@dataclass(frozen=True)
class Drawing:
    """How tokens are chosen. The default is greedy, and a temperature of 1 alone draws from the model as it is."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    processors: Sequence[Any] = ()  # transformers' own, which get the tokens so far and the logits

    @staticmethod
    def for_chatting(generation: Any, temperature: float) -> "Drawing":
        """Follow a model's generation_config.json, with transformers' default for top-k."""
        processors: list[Any] = []
        if generation.repetition_penalty not in (None, 1):
            processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(generation.repetition_penalty)))
        if generation.no_repeat_ngram_size:
            processors.append(transformers.NoRepeatNGramLogitsProcessor(generation.no_repeat_ngram_size))
        if banned := generation.suppress_tokens:
            processors.append(lambda _, logits: logits.index_fill(1, send(banned, logits.device), -math.inf))
        top_k = 50 if generation.top_k is None else generation.top_k
        return Drawing(temperature, top_k, 0.95, generation.min_p or 0.0, processors)

    def choose(self, tokens: Tensor, logits: Tensor, keys: Sequence[Sequence[int]]) -> Tensor:
        """Choose each row's next token. A row's random numbers are a function of its key and of nothing else."""
        for processor in self.processors:
            logits = processor(tokens, logits)
        if self.temperature <= COLDEST:
            return logits.argmax(1)
        return _draw(self._without_the_tail(logits / self.temperature), keys)

    def _without_the_tail(self, logits: Tensor) -> Tensor:
        if not self.top_k and self.top_p == 1 and not self.min_p:
            return logits
        best = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        p = best.softmax(1)
        is_tail = (p.cumsum(1) - p >= self.top_p) | (p < self.min_p * p[:, :1])
        return logits.masked_fill(logits < best.masked_fill(is_tail, math.inf).amin(1, keepdim=True), -math.inf)


def _draw(logits: Tensor, keys: Sequence[Sequence[int]]) -> Tensor:
    """The Gumbel-max trick, first among blocks of the vocabulary and then inside the block that won.

    That takes a few hundred random numbers for a token, so the host can make them. A single number, looked up in the
    cumulative probabilities, would pick another token far more often when the logits are rounded differently.
    """
    side = math.ceil(math.sqrt(logits.shape[1]))
    blocks = F.pad(logits, (0, side * side - logits.shape[1]), value=-math.inf).unflatten(1, (side, side))
    # These two classes give the same numbers in every version of numpy.
    drawn = [np.random.RandomState(np.random.PCG64([len(key), *key])).gumbel(size=(2, side)) for key in keys]
    noise = send(np.array(drawn, dtype=np.float32), logits.device)
    block = (blocks.logsumexp(2) + noise[:, 0]).argmax(1)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, side))[:, 0]
    return block * side + (inside + noise[:, 1]).argmax(1)

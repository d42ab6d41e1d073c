"""Greedy decoding, batched and with a KV cache, of a model that may be split between ranks.

transformers' generate() needs the whole model in one process. Here each new token is one micro-batch, so it goes
through the stages or the shards exactly as a training step's would.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from data import MicroBatch, collate
from errors import Stopped
from job import Job
from model import LanguageModel
from modeling.head import Head
from system import hardware


@dataclass(frozen=True)
class Prompt:
    text: str  # as people read it, without the chat template
    ids: list[int]  # as the model reads it
    limit: int  # the most tokens that the answer may have
    expected: str | None = None  # how the data goes on


class Decoder:
    """Answers prompts by calling `forward` on micro-batches. If the model is split, all ranks make the same calls."""

    def __init__(self, job: Job, model: LanguageModel, forward: Callable[[MicroBatch], object]) -> None:
        self.job, self.model, self.forward = job, model, forward
        own = job.architecture.get_text_config().eos_token_id or []
        self.ends = {*job.end_ids, job.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])}
        planned = job.micro_batch_tokens or job.micro_batch_size * job.cfg.seq_len
        self.tokens_at_once = planned if job.technique.whole_model else min(job.ranks.peers.gather(planned))

    @torch.no_grad()
    def answer(self, prompts: list[Prompt]) -> list[str]:
        job = self.job
        answers: dict[int, list[int]] = {}
        self.model.eval()
        try:
            # Compiled blocks would need a graph for each new shape.
            with torch.compiler.set_stance("force_eager"), hardware.autocast(job.ranks.device, job.dtype):
                for group in self._groups(prompts):
                    answers |= zip(group, self._decode([prompts[number] for number in group]), strict=True)
        finally:
            self.model.train()
        return [job.tokenizer.decode(answers[number], skip_special_tokens=True) for number in range(len(prompts))]

    def _groups(self, prompts: list[Prompt]) -> Iterator[list[int]]:
        """Group prompts of similar length, with no more tokens in a group than the plan allows a micro-batch."""
        longest_answer = max(prompt.limit for prompt in prompts)
        left = sorted(range(len(prompts)), key=lambda number: -len(prompts[number].ids))
        while left:
            count = max(1, self.tokens_at_once // (len(prompts[left[0]].ids) + longest_answer))
            yield left[:count]
            left = left[count:]

    def _decode(self, prompts: list[Prompt]) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in prompts]
        going = list(range(len(prompts)))
        # Other kinds of layer keep their state in ways of their own, so those models read all the tokens each time.
        cache = DynamicCache(config=self.job.architecture) if self.model.traits.unmasked else None
        mask = torch.zeros(len(prompts), 0, dtype=torch.long)
        while going:
            texts = [prompt.ids + answer for prompt, answer in zip(prompts, answers, strict=True)]
            if cache is None:
                tokens = self._likeliest(_whole(texts))
            else:
                micro, mask = _new_tokens(texts, mask)
                tokens = self._likeliest(replace(micro, cache=cache))
                if not self.job.technique.whole_model:
                    _count_in_absent_layers(cache, mask.shape[1], self.job.ranks.device)
            going = [number for number in going if tokens[number] not in self.ends]
            for number in going:
                answers[number].append(tokens[number])
            going = [number for number in going if len(answers[number]) < prompts[number].limit]
        return answers

    def _likeliest(self, micro: MicroBatch) -> list[int]:
        """Each line's next token."""
        ranks, found = self.job.ranks, []

        def pick(micro: MicroBatch, head: Head) -> Tensor:
            found.append(torch.cat([logits.argmax(1) for logits in head.logits()]))
            return head.hidden.new_zeros(())

        if self.job.technique.whole_model and ranks.peers.stop.is_set():
            raise Stopped
        self.forward(replace(micro, loss=pick).to(ranks.device))
        if self.job.technique.whole_model:
            return list(hardware.when_ready(found[0]).tolist())
        mine = hardware.when_ready(found[0]).tolist() if found else [0] * len(micro.inputs)
        return [int(by_rank[-1]) for by_rank in ranks.exchange(mine)]  # in a pipeline, the last rank has the head


def _whole(texts: list[list[int]]) -> MicroBatch:
    """A line for each text, in which only the last token predicts."""
    return collate([[(np.array([*text, 0]), np.arange(len(text)) == len(text) - 1)] for text in texts])


def _new_tokens(texts: list[list[int]], mask: Tensor) -> tuple[MicroBatch, Tensor]:
    """A micro-batch of the tokens that the KV cache lacks, and the new attention mask. Prompts are left-padded."""
    width = 1 if mask.numel() else max(map(len, texts))
    inputs = torch.tensor([([0] * width + text)[-width:] for text in texts])
    positions = torch.tensor([list(range(len(text) - width, len(text))) for text in texts])
    mask = torch.cat([mask, (positions >= 0).long()], 1)
    last = torch.arange(1, len(texts) + 1) * width - 1
    return MicroBatch(inputs, positions.clamp(min=0), last, torch.zeros_like(last), mask=mask), mask


def _count_in_absent_layers(cache: Any, length: int, device: torch.device) -> None:
    """Pad the cache of the layers that this pipeline stage lacks, since transformers sizes its masks by the first."""
    for number in range(len(cache.layers)):
        if missing := length - cache.get_seq_length(number):
            nothing = torch.zeros(1, 1, missing, 1, device=device)
            cache.update(nothing, nothing, number)

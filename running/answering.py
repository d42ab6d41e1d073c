"""The sampler on a run's ranks: they divide the prompts, and a split model computes as it does in a training step."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from data import MicroBatch, collate
from errors import Stopped, first_line
from job import Job
from model import LanguageModel
from modeling import placement
from modeling.drawing import Drawing
from modeling.head import Head
from modeling.kv_cache import Cache
from modeling.sampling import GREEDY, Request, Sampler, Watch
from strategy import Strategy
from system import hardware
from system.hardware import send
from system.shares import divide


class CannotSample(Exception):
    """A whole model has failed on some rank. Every rank raises it, and the model can go on training."""


class RunSampler(Sampler):
    """Samples from the weights that are being trained. Every rank makes the same calls."""

    def __init__(self, job: Job, strategy: Strategy, model: LanguageModel) -> None:
        super().__init__(model.lm, job.ranks.device)
        self.job, self.strategy, self.model, self.ranks = job, strategy, model, job.ranks
        self.is_whole, self.stages = job.technique.whole_model, job.technique.stages
        self.merges = self.is_whole or self.stages > 1  # FSDP has a block's weights only while it computes that block
        self.captures = self.is_whole and not job.derived.streamed
        self.harmless = self.harmless if self.is_whole else ()  # the other ranks would wait for the rest of that pass
        planned = job.micro_batch_tokens or job.micro_batch_size * job.cfg.seq_len
        self.tokens_at_once = planned if self.is_whole else min(job.ranks.peers.gather(planned))
        self.ends = job.course.reply_ends
        self.work: list[tuple[float, float]] = []  # each rank's tokens and seconds, in the latest call

    def share_of(self, requests: Sequence[Request]) -> list[int]:
        """The numbers of the requests that this rank works on. All stages of one pipeline have the same."""
        workers, weights = self.ranks.size // self.stages, self.job.shares.weights
        if self.job.technique.own_data:  # a federation's shares are each client's own
            weights = [1.0] + [0.0] * (workers - 1)
        alike: dict[tuple[int, ...], list[int]] = {}  # one rank computes a prompt once for all its replies
        for number, request in enumerate(requests):
            alike.setdefault(tuple(request.ids), []).append(number)
        groups = list(alike.values())
        costs = [len(requests[group[0]].ids) + sum(requests[number].limit for number in group) for group in groups]
        return [number for place in divide(costs, weights)[self.ranks.rank % workers] for number in groups[place]]

    def replies(
        self, requests: Sequence[Request], drawing: Drawing = GREEDY, watch: Watch | None = None
    ) -> list[list[int]]:
        """Every request's reply, on every rank. All raise Stopped together. `watch` sees only this rank's share."""
        numbers, began = self.share_of(requests), time.monotonic()
        told: dict[str, Any] = {}  # it stays empty if the run is being stopped
        self.model.eval()
        try:
            with suppress(Stopped), hardware.autocast(self.device, self.job.dtype), torch.no_grad():
                mine = self.generate([requests[n] for n in numbers], self.ends, drawing, watch) if numbers else []
                self._keep_in_lockstep()
                told["replies"] = list(zip(numbers, mine, strict=True))
                told["work"] = sum(map(len, mine)), time.monotonic() - began
        except Exception as error:  # a model of the user's own may fail in any way, and that must not cost the run
            if not self.is_whole:
                raise
            told["error"] = first_line(error)
        finally:
            self.model.train()
        by_rank = self.ranks.peers.gather(told)
        if errors := [each["error"] for each in by_rank if "error" in each]:
            raise CannotSample(errors[0])
        if not all(by_rank):
            raise Stopped
        self.work = [each["work"] for each in by_rank]
        found = {number: reply for each in by_rank for number, reply in each["replies"]}
        return [found[number] for number in range(len(requests))]

    def _keep_in_lockstep(self) -> None:
        """Ranks of a split model meet before each pass, so one that has finished goes on until all have."""
        while not self.is_whole and any(self.ranks.exchange([0])[0]):
            if self.stages == 1:  # the others need its slices of the weights
                with torch.compiler.set_stance("force_eager"):
                    self._through_the_split(collate([]).to(self.device))

    def _through_the_split(self, micro: MicroBatch) -> None:
        assert self.strategy.forward
        self.strategy.forward(self.job, self.model, micro)

    def before_pass(self) -> None:
        if not self.is_whole:
            self.ranks.exchange([1])
        elif self.ranks.peers.stop.is_set():
            raise Stopped

    def forward(self, tokens: Tensor, positions: Tensor | None, mask: Tensor | None, cache: Any) -> tuple[Tensor, Any]:
        if self.is_whole:
            return super().forward(tokens, positions, mask, cache)
        found = [tokens.new_zeros(len(tokens), 1, dtype=torch.float32)]

        def take(micro: MicroBatch, head: Head) -> Tensor:
            found.append(torch.cat(list(head.logits())))
            return head.hidden.new_zeros(())

        last = send(range(tokens.shape[1] - 1, tokens.numel(), tokens.shape[1]), self.device)
        self._through_the_split(MicroBatch(tokens, positions, last, last, loss=take, cache=cache, mask=mask))
        if self.stages > 1 and isinstance(cache, Cache):
            cache.fill_absent_layers(tokens)
        return found[-1], cache

    def across_stages(self, numbers: Tensor) -> Tensor:
        return self.strategy.across_stages(numbers)

    def spare_memory(self) -> int:
        return placement.spare_memory(self.device, self.job.memory_budget)

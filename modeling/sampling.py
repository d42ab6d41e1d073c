"""The sampler, which writes the replies for a run's samples and scores and for generate.py. It batches continuously.

A prefix that prompts share is computed once, and so is a prompt that is asked several times. Prompts are computed
without padding, and then join the batch. Each pass gives every row of it one more token, and a finished row leaves.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from modeling import cuda_graphs, hybrids, kv_cache, placement, probes
from modeling.drawing import Drawing
from modeling.kv_cache import Cache
from modeling.merged import merged
from modeling.sdpa import working_dtype
from system.hardware import send, when_ready

MOST_ROWS_ON_A_CPU, MOST_ROWS = 128, 512  # more would take memory, and gain no speed
READ_EVERY = 4  # tokens that a card computes before the host looks at them
PASS_COST = 64  # one more pass takes about as long as this many more tokens in a pass
WORTH_A_GRAPH = 8  # tokens that are still to be written
GREEDY = Drawing()

Ids = tuple[int, ...]
Watch = Callable[[int, list[int], bool], object]  # gets a request's number, its new tokens, and whether it has ended


@dataclass(frozen=True)
class Request:
    ids: Sequence[int]
    limit: int  # the most tokens that the reply may have
    key: Ids = ()  # with a token's position, it decides the random draw; for example (seed, step, row)


@dataclass
class _Row:
    number: int
    ids: Ids
    limit: int
    key: Ids
    prefix: Ids = ()  # the part of `ids` that it shares with other rows
    length: int = 0  # of its tokens in the batch
    reply: list[int] = field(default_factory=list)  # as far as the host has read it

    @property
    def end(self) -> int:
        return len(self.ids) + self.limit

    @property
    def known(self) -> int:
        """Its length for position ids. On a card it runs a few tokens past its limit, where the context may end."""
        return min(self.length, self.end - 1)


@dataclass
class _Batch:
    rows: list[_Row]
    tokens: Tensor  # padded on the left; the cache has all but the last column
    cache: Any  # None if the model has none, and must read all the tokens each time
    graph: cuda_graphs.FixedPass | None = None

    @property
    def tokens_left(self) -> int:
        return max(row.end - row.length for row in self.rows)


class Sampler:
    """Samples from a Hugging Face model in eval mode. To run a split model, override `forward` and `across_stages`."""

    merges = True  # whether `lm` holds the weights that `forward` computes with
    captures = True  # whether they also stay in place, as a CUDA graph needs
    tokens_at_once = 1024  # this many are known to fit in one forward pass, and so in the cache too

    # If a trial in `_abilities` raises one of these, the model only lacks that ability.
    harmless: tuple[type[Exception], ...] = (RuntimeError, ValueError, IndexError, TypeError, AttributeError)

    def __init__(self, lm: Any, device: torch.device) -> None:
        self.lm, self.device = lm, device
        self.arguments, self.cache_argument = kv_cache.arguments(lm), kv_cache.cache_argument(lm)
        # Beyond this length, LongRoPE (Phi-3) turns all the tokens of a pass by other angles, in whichever row.
        rope = getattr(lm.config.get_text_config(), "rope_parameters", None) or {}
        self.short_rope = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf

    def forward(self, tokens: Tensor, positions: Tensor | None, mask: Tensor | None, cache: Any) -> tuple[Tensor, Any]:
        """Compute the logits of each row's last token. They come with the cache, since a few families make one."""
        inputs: dict[str, Any] = {} if positions is None else {"position_ids": positions}
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in self.arguments else {}
        inputs |= {self.cache_argument: cache, "use_cache": True} if self.cache_argument else {}
        inputs |= {} if mask is None else {"attention_mask": mask}
        output = self.lm(input_ids=tokens, **inputs)
        cache = cache if isinstance(cache, Cache) else getattr(output, self.cache_argument, None)
        return output.logits[:, -1].float(), cache

    def before_pass(self) -> None:
        """This is called even where a CUDA graph takes the place of `forward`."""

    def across_stages(self, numbers: Tensor) -> Tensor:
        """Take the maximum over a pipeline's stages. Those without the head have logits of 0, and so choose token 0."""
        return numbers

    def spare_memory(self) -> int:
        return min(map(placement.spare_memory, {p.device for p in self.lm.parameters()}))

    @torch.no_grad()
    def generate(
        self, requests: Sequence[Request], ends: Collection[int], drawing: Drawing = GREEDY, watch: Watch | None = None
    ) -> list[list[int]]:
        """Write a reply to each request. It stops at its limit, or with one of `ends` as its last token."""
        rows = [_Row(number, tuple(each.ids), each.limit, each.key) for number, each in enumerate(requests)]
        memory = self.spare_memory() * 2 // 3  # the rest is for a pass's activations
        # Compiled blocks would need a graph for each new shape.
        with torch.compiler.set_stance("force_eager"), merged(self.lm, memory // 2 * self.merges) as taken:
            batches = len(rows) > 1 and max(row.end for row in rows) <= self.short_rope
            joins, continues = self._abilities if batches else (False, False)
            most = self._most_rows(rows, memory - taken) if joins else 1
            waiting = deque(_in_order(rows, shares=joins and continues))
            prefix_cache, batch = lru_cache(1)(lambda ids: self._prefill([ids])[1]), None
            while batch or waiting:
                running = len(batch.rows) if batch else 0
                # Joining copies the cache, so new rows wait until there is room for many.
                if waiting and most - running >= min(len(waiting), max(1, most // 4)):
                    new = [waiting.popleft() for _ in range(min(len(waiting), most - running))]
                    begun = [self._begin(group, prefix_cache, drawing) for group in self._groups(new)]
                    batch = _joined([batch, *begun] if batch else begun)
                    del begun
                elif batch:
                    self._decode(batch, drawing)
                batch = batch and self._without_finished(batch, ends, watch)
        return [row.reply for row in rows]

    def _most_rows(self, rows: list[_Row], memory: int) -> int:
        by_token, by_row = self._sizes
        longest = max(row.end for row in rows)
        fit = max(memory // (by_row + by_token * (longest + kv_cache.SPARE)), self.tokens_at_once // longest)
        most = max(1, min(fit, MOST_ROWS_ON_A_CPU if self.device.type == "cpu" else MOST_ROWS))
        return -self._agreed(-most)  # the least of any stage

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """Measure the bytes of each cached token, and those that a row takes whatever its length."""
        logits, cache = self._prefill([(1, 2)])
        by_token, states = cache.sizes()
        return by_token, 2 * states + 6 * logits.nbytes  # both are copied as a token is computed and drawn

    def _agreed(self, number: int) -> int:
        return int(when_ready(self.across_stages(send([number], self.device))))

    def _groups(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        """Group rows for their first pass, which goes as far as the shortest one. Decoding reads the rest of each."""
        for prefix, alike in groupby(rows, key=lambda row: row.prefix):
            left = list(alike)[::-1]  # from the longest down
            slack = min(16, len({len(row.ids) for row in left}) // 8)  # a few more steps save many passes
            while left:
                longest, prompts, group = len(left[0].ids), set(), []
                for row in left:
                    prompts.add(row.ids)
                    is_full = len(prompts) > max(1, self.tokens_at_once // (longest - len(prefix)))
                    if is_full or len(row.ids) < longest - slack:
                        break
                    group.append(row)
                yield group
                left = left[len(group) :]

    def _begin(self, rows: list[_Row], prefix_cache: Callable[[Ids], Cache], drawing: Drawing) -> _Batch:
        cut, prefix = len(rows[-1].ids), rows[0].prefix
        distinct = list(dict.fromkeys(row.ids[:cut] for row in rows))
        logits, cache = self._prefill(distinct, prefix_cache(prefix) if prefix else None, len(prefix))
        if len(distinct) < len(rows):
            copies = send([distinct.index(row.ids[:cut]) for row in rows], self.device)
            logits, cache = logits.index_select(0, copies), cache.copy_of(copies)
        for row in rows:
            row.length = cut
        batch = _Batch(rows, send([row.ids[:cut] for row in rows], self.device), cache)
        self._append(batch, logits, drawing)
        return batch

    def _prefill(self, prompts: list[Ids], prefix: Cache | None = None, shared: int = 0) -> tuple[Tensor, Any]:
        """Compute prompts of one length. `prefix` has one row, with their first `shared` tokens."""
        cache = self._new_cache() if prefix is None else prefix.copy_of(send([0] * len(prompts), self.device))
        tokens = send([ids[shared:] for ids in prompts], self.device)
        return self._pass(tokens, [shared] * len(prompts), None, cache)

    def _new_cache(self) -> Cache | None:
        is_usual = getattr(self.lm, "_supports_default_dynamic_cache", lambda: False)()
        return Cache(self.lm.config) if self.cache_argument and is_usual else None

    def _pass(self, tokens: Tensor, first: list[int], padding: Tensor | None, cache: Any) -> tuple[Tensor, Any]:
        """Run one forward pass. `first` has each row's first position, and `padding` masks rows of unequal length."""
        positions = send([range(start, start + tokens.shape[1]) for start in first], self.device)
        if isinstance(cache, Cache):
            cache.is_compileable = padding is not None
        self.before_pass()
        return self.forward(tokens, positions if "position_ids" in self.arguments else None, padding, cache)

    def _next_logits(self, batch: _Batch) -> Tensor:
        width, mask = batch.tokens.shape[1], None
        if any(row.length < width for row in batch.rows) and batch.cache.has_attention:
            starts = send([[width - row.length] for row in batch.rows], self.device)
            mask = (torch.arange(width, device=self.device) >= starts).long()
        count = width if batch.cache is None else 1
        if batch.rows[0].end > width == self.short_rope + 1:  # the cached keys have the old angles
            count, batch.cache = width, self._new_cache()
        first = [row.known - count for row in batch.rows]
        logits, batch.cache = self._pass(batch.tokens[:, -count:].contiguous(), first, mask, batch.cache)
        return logits

    def _next_logits_by_graph(self, batch: _Batch) -> Tensor:
        if not (batch.graph and batch.cache.spare):
            batch.graph = None  # its memory is free before the next is made
            if batch.tokens_left < WORTH_A_GRAPH or not self._can_capture:
                return self._next_logits(batch)
        self.before_pass()
        rows = batch.rows
        batch.graph = batch.graph or cuda_graphs.FixedPass(self.forward, batch.cache, len(rows), self.device).capture()
        return batch.graph(batch.tokens[:, -1:], [row.known - 1 for row in rows], [row.length for row in rows])

    def _decode(self, batch: _Batch, drawing: Drawing) -> None:
        steps = 1 if self.device.type == "cpu" else READ_EVERY
        for _ in range(min(steps, batch.tokens_left)):
            self._append(batch, self._next_logits_by_graph(batch), drawing)

    def _append(self, batch: _Batch, logits: Tensor, drawing: Drawing) -> None:
        """Give each row its next token: the one that is chosen, or the prompt's own while that lasts."""
        keys = [(*row.key, max(0, row.length - len(row.ids))) for row in batch.rows]
        tokens = self.across_stages(drawing.choose(batch.tokens, logits, keys))
        given = [row.ids[row.length] if row.length < len(row.ids) else -1 for row in batch.rows]
        if max(given) >= 0:
            own = send(given, self.device)
            tokens = torch.where(own >= 0, own, tokens)
        batch.tokens = torch.cat([batch.tokens, tokens[:, None]], 1)
        for row in batch.rows:
            row.length += 1

    def _without_finished(self, batch: _Batch, ends: Collection[int], watch: Watch | None) -> _Batch | None:
        """Read the new tokens, which is the only wait for the card, and drop the rows that have ended."""
        going = []
        latest = when_ready(batch.tokens[:, -READ_EVERY:]).tolist()
        for place, (row, tokens) in enumerate(zip(batch.rows, latest, strict=True)):
            unread = row.length - len(row.ids) - len(row.reply)
            new = tokens[len(tokens) - unread :][: row.limit - len(row.reply)]
            new = next((new[: count + 1] for count, token in enumerate(new) if token in ends), new)
            row.reply += new
            has_ended = bool(new) and (new[-1] in ends or len(row.reply) == row.limit)
            if not has_ended:
                going.append(place)
            if watch and new:
                watch(row.number, new, has_ended)
        if len(going) in (0, len(batch.rows)):
            return batch if going else None
        # The last rows move into the holes, so that the rest of the cache is not copied.
        holes, order = sorted(set(range(len(going))) - set(going)), list(range(len(going)))
        movers = going[len(going) - len(holes) :]
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        rows = [batch.rows[place] for place in order]
        width = max(row.length for row in rows)
        batch.cache.shrink(send(holes, self.device), send(movers, self.device), len(rows), width - 1)
        return replace(batch, rows=rows, tokens=batch.tokens[:, -width:].index_select(0, send(order, self.device)))

    @cached_property
    def _abilities(self) -> tuple[bool, bool]:
        """Whether rows of different lengths can share a batch, and whether a prompt can go on from a cached prefix.

        Plain attention can do both. A mixer may keep its state outside the cache, or read it only for single tokens,
        and a model that takes no positions may count the padding. So those are tried.
        """
        if (cache := self._new_cache()) is None or not cache.has_plain_rows:
            return False, False
        if "position_ids" in self.arguments and not hybrids.mixers(self.lm):
            return True, True
        long, short = (1, 2, 3, 4, 5, 6, 7, 8), (8, 6, 4, 2, 1)
        expected = torch.cat([self._prefill([ids])[0] for ids in (long, short)])

        def joined() -> Tensor:
            parts = [
                _Batch([_Row(0, ids, 1, (), length=len(ids))], send([ids], self.device), self._prefill([ids[:-1]])[1])
                for ids in (long, short)
            ]
            return self._next_logits(_joined(parts))

        def continued() -> Tensor:
            return torch.cat(
                [self._prefill([ids], self._prefill([ids[:-2]])[1], len(ids) - 2)[0] for ids in (long, short)]
            )

        def passes(trial: Callable[[], Tensor]) -> bool:
            fails = True
            with suppress(*self.harmless):
                fails = self._differ(expected, trial())
            return not self._agreed(fails)

        return passes(joined), passes(continued)

    @cached_property
    def _can_capture(self) -> bool:
        """Whether a pass of fixed shapes gives the usual logits, and never makes the host wait for the card."""
        has_plain_positions = self.short_rope == math.inf and "position_ids" in self.arguments
        if not (self.captures and has_plain_positions and cuda_graphs.suits(self.lm, self.device)):
            return False
        cache = self._prefill([(1, 2, 3)])[1]
        if not (isinstance(cache, Cache) and cache.only_appends):
            return False
        with suppress(*self.harmless):
            with cuda_graphs.noting_waits() as waits:
                found = cuda_graphs.FixedPass(self.forward, cache, 1, self.device)(send([[4]], self.device), [3], [4])
            return not waits and not self._differ(self._prefill([(1, 2, 3, 4)])[0], found)
        return False

    def _differ(self, expected: Tensor, found: Tensor) -> bool:
        """Compare logits at the model's own precision, which may be less than their fp32."""
        tolerance = probes.rounding(expected.device, working_dtype(next(self.lm.parameters())))
        return probes.differ(expected, found, tolerance)


def _joined(batches: list[_Batch]) -> _Batch:
    if len(batches) == 1:
        return batches[0]
    width = max(batch.tokens.shape[1] for batch in batches)
    batches[0].graph = None  # it would keep the old cache's memory
    batches[0].cache.take_in([batch.cache for batch in batches[1:]], width - 1)
    # The padding repeats a row's own first token, so that a repetition penalty sees nothing new in it.
    tokens = [torch.cat([b.tokens[:, :1].expand(-1, width - b.tokens.shape[1]), b.tokens], 1) for b in batches]
    return _Batch([row for batch in batches for row in batch.rows], torch.cat(tokens), batches[0].cache)


def _in_order(rows: list[_Row], shares: bool) -> list[_Row]:
    """Find the rows' prefixes, and sort them so that a batch has rows of one prefix and of similar lengths."""
    if shares:
        prefixes = _prefixes(sorted({row.ids for row in rows}))[1]
        for row in rows:
            row.prefix = prefixes.get(row.ids, ())
    # The short ones go first. They have grown by the time that longer ones join them, so there is less padding.
    return sorted(rows, key=lambda row: (row.prefix, len(row.ids), row.ids))


def _prefixes(prompts: list[Ids], depth: int = 32) -> tuple[int, dict[Ids, Ids]]:
    """Choose the prefixes that save the most tokens of these sorted prompts. Returns that count, and each one's."""
    if len(prompts) < 2 or not depth:
        return 0, {}
    common = len(commonprefix([prompts[0], prompts[-1]]))
    branches = [
        _prefixes(list(alike), depth - 1) for _, alike in groupby(prompts, lambda ids: ids[common : common + 1])
    ]
    prefix = prompts[0][: min(common, len(prompts[0]) - 1)]  # a prompt's last token must be computed with its logits
    together, apart = (len(prompts) - 1) * len(prefix) - PASS_COST, sum(saved for saved, _ in branches)
    if together > apart:
        return together, dict.fromkeys(prompts, prefix)
    return apart, {ids: its for _, chosen in branches for ids, its in chosen.items()}

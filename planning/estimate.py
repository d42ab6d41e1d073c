"""How long a step would take in each way of dividing it: products, passes over memory, and what travels.

It is an estimate. Its constants are round numbers that bring it near the measurements in docs/benchmarks.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from control import Ranks
from planning.peak_memory import frozen_block, memory, recomputed_blocks
from planning.records import MemoryBudget, ModelProfile, Speeds
from system.shares import divide, fixed_shares
from technique import Plain
from tokenizing import padding
from tokenizing.prefixes import REPEAT

EFFICIENCY = 0.7  # the part of a device's best rate that the products of a real model reach
PASSES_OVER_ACTIVATIONS = {False: 4, True: 2}  # in a forward, without and with --compile
KERNELS_A_BLOCK = {False: 50, True: 25}  # likewise
BYTES_A_LOGIT = {False: 8, True: 3}  # that the loss moves in each pass, likewise
BYTES_AN_UPDATE = {False: 44, True: 140}  # moved for each parameter by clipping and AdamW, or by --lean
HOST_MEMORY = 20e9  # bytes a second, for an update that the host makes


@dataclass(frozen=True)
class Team:
    """The ranks that would take part, and the rows that they would get."""

    ranks: Ranks  # only its size and its backend count
    members: list[int]  # their numbers among all the ranks that were started
    rooms: list[MemoryBudget]
    speeds: list[Speeds]
    workers: list[list[int]]
    usual_length: float  # of a row

    def only(self, members: Sequence[int], shares_memory: bool = False) -> "Team":
        """Some ranks of one PC, which then have its host memory to themselves."""
        more, size = len(self.members) / len(members), len(members)
        rooms = [replace(self.rooms[n], ranks=size, host=int(more * self.rooms[n].host)) for n in members]
        rooms = [replace(room, budget=int(more * room.budget)) if shares_memory else room for room in rooms]
        speeds, workers = [self.speeds[n] for n in members], [[n] for n in range(size)]
        return Team(replace(self.ranks, size=size), list(members), rooms, speeds, workers, self.usual_length)


@dataclass(frozen=True)
class Load:
    """What one rank holds and computes."""

    needs: ModelProfile  # with the rank's memory savers
    rows: int  # of a micro-batch
    stage: int = 0
    layers: int = 0  # of its stage; 0 is all of them


def fills_by_tokens(technique: Plain, needs: ModelProfile) -> bool:
    """Whether a planned row holds several conversations. It does not if the user has counted in rows."""
    return needs.packed and not technique.rows_asked() and technique.fills_by_tokens


def tokens_at_once(technique: Plain, load: Load, usual_length: float) -> float:
    return load.rows * (load.needs.length if fills_by_tokens(technique, load.needs) else usual_length)


@cache
def _padded(lengths: tuple[int, ...], share: int, rows: int, tokens: int, on_card: bool) -> tuple[float, float]:
    """Lay these rows out as the loader will, `share` of them at a time. Returns the means of what comes out."""
    firsts = range(0, max(1, len(lengths) - share + 1), share)
    steps = [sorted(lengths[first : first + share], reverse=True) for first in firsts]
    sizes = [
        len(lines) * step[lines[0][0]] for step in steps for lines in padding.micro_batches(step, rows, tokens, on_card)
    ]
    return len(sizes) / len(steps), sum(sizes) / len(sizes)


def micro_batches(technique: Plain, load: Load, rows: int, length: float, kind: str) -> tuple[float, float]:
    """How many micro-batches so many rows make on that kind of device, and the tokens that each of them computes."""
    if load.needs.pads and load.needs.some_lengths and rows:
        tokens = load.rows * load.needs.length if fills_by_tokens(technique, load.needs) else 0
        return _padded(load.needs.some_lengths, rows, load.rows, tokens, kind == "cuda")
    sharing = load.needs.sharing
    prefix, own = sharing.between * length, sharing.own * length
    at_once = float(load.rows)
    if fills_by_tokens(technique, load.needs):
        at_once = (tokens_at_once(technique, load, length) - prefix) / (own + REPEAT * (length - own))
    count = max(1, math.ceil(rows / max(1, at_once) - 1e-9))
    return count, length * sharing.computed(rows, count) / count


def micro_seconds(technique: Plain, load: Load, speeds: Speeds, tokens: float, length: float) -> float:
    """One rank's forward and backward of so many tokens, in rows of that length."""
    cfg, needs = technique.cfg, load.needs
    blocks, head = load.layers or needs.layers, needs.vocab * needs.width
    passes = 1 if cfg.eval_only else 2 if cfg.lora else 3  # backward has a product for the input and for the weight
    again = 0 if cfg.eval_only else recomputed_blocks(cfg, needs, blocks)
    again_costs = 0.75 if cfg.lora else 1  # a frozen block's last product is not needed again

    # A weight is read for each product. A packed one is first unpacked, and autocast first copies one of 32 bits.
    stored = needs.frozen_bytes if cfg.lora else needs.trained_bytes
    a_weight = stored if stored == needs.bytes_per_number else stored + 2 * needs.bytes_per_number
    weights = (needs.parameters - needs.outside) * (a_weight + (needs.frozen_bytes + 0.5 if cfg.quantize else 0))
    activations = PASSES_OVER_ACTIVATIONS[cfg.compile] * tokens * needs.saved_per_row / needs.length
    products = 2 * tokens * (needs.linear + needs.layers * needs.width * length)
    forward = products / (EFFICIENCY * speeds.products) + (weights + activations) / speeds.memory
    if not technique.keeps_freed_memory:  # each result is then written to new pages, and half of the passes write
        forward += activations / 2 * speeds.a_new_byte
    forward = max(forward / needs.layers, KERNELS_A_BLOCK[cfg.compile] * speeds.launch)
    forward += needs.expert_matrices / needs.layers * speeds.an_expert
    seconds = forward * (passes * blocks + again_costs * again)
    if needs.derived.streamed:  # each comes once for forward and once for backward; only what the products leave shows
        copying = needs.derived.streamed * frozen_block(cfg, needs) / speeds.bus
        seconds = max(forward * blocks, copying) + (0 if cfg.eval_only else max(seconds - forward * blocks, copying))
    if passes == 3:  # the new gradient is added to the one that is there
        seconds += 3 * needs.trained_bytes * (needs.trainable - needs.outside) * blocks / needs.layers / speeds.memory
    if load.stage == technique.stages - 1:
        chunks = math.ceil(tokens / (needs.derived.loss_rows or 2048))
        a_logit = BYTES_A_LOGIT[cfg.compile and needs.fuses_loss]
        moved = chunks * head * needs.bytes_per_number + a_logit * tokens * needs.vocab
        seconds += passes * (2 * tokens * head / (EFFICIENCY * speeds.products) + moved / speeds.memory)
    if needs.derived.inputs_on_host:
        seconds += 2 * blocks * tokens * needs.width * stored / speeds.bus
    return seconds


def seconds_alone(technique: Plain, needs: ModelProfile, speeds: Speeds, rows: float, length: float) -> float:
    """A step of so many rows on one device that has room for all of it."""
    update = BYTES_AN_UPDATE[technique.cfg.lean and not technique.cfg.compile] * needs.trainable / speeds.memory
    whole = Load(needs, math.ceil(rows), stage=technique.stages - 1)
    return micro_seconds(technique, whole, speeds, length * needs.sharing.computed(rows, 1), length) + update


def _update_seconds(technique: Plain, load: Load, room: MemoryBudget, speeds: Speeds) -> float:
    cfg, needs = technique.cfg, load.needs
    each = BYTES_AN_UPDATE[cfg.lean and not cfg.compile]
    if technique.copied_from_host(needs, room.ranks, 1):
        return each * needs.trainable / HOST_MEMORY  # the ranks divide the weights, but share that memory
    share = memory(technique, needs, 1, room, load.stage, load.layers)["optimizer"] / max(1, needs.optimizer_bytes)
    return each * min(1, share) * needs.trainable / speeds.memory


def step_seconds(technique: Plain, team: Team, loads: list[Load]) -> float:
    """A whole step, on the replica that finishes last."""
    cfg, length, size = technique.cfg, team.usual_length, len(loads)
    replicas = size // technique.stages
    chains = [range(first, size, replicas) for first in range(replicas)]

    def of_chain(chain: range, rows: int) -> tuple[float, float]:
        """Micro-batches follow each other at the pace of the slowest stage, once the first is through."""
        micros, tokens = micro_batches(technique, loads[chain[0]], rows, length, team.rooms[chain[0]].kind)
        each = [micro_seconds(technique, loads[n], team.speeds[n], tokens, length) for n in chain]
        return sum(each) + (micros - 1) * max(each), micros

    weights = fixed_shares(cfg.shares) or [1.0] * replicas
    if cfg.shares == "auto" and technique.follows_speeds:
        weights = [1 / of_chain(chain, cfg.batch_size)[0] for chain in chains]
    weights = weights if len(weights) == replicas else [1.0] * replicas  # a client's are for its own ranks
    shares = [len(part) for part in divide([1] * min(cfg.batch_size, 1024), weights)]
    rows = [math.ceil(share * cfg.batch_size / sum(shares)) for share in shares]
    computing, micros = max(of_chain(chain, count) for chain, count in zip(chains, rows, strict=True))

    needs = loads[0].needs
    sent = technique.traffic(needs, team.ranks, len(team.workers), loads[0].rows, length) if size > 1 else 0
    copied = technique.copied_from_host(needs, size, math.ceil(micros))
    travel = max(sent / each.link + copied / each.bus for each in team.speeds)
    if team.rooms[0].kind == "cuda":  # a CPU's cores do the sending themselves
        travel -= technique.hidden_traffic * min(travel, computing)
    update = max(_update_seconds(technique, *each) for each in zip(loads, team.rooms, team.speeds, strict=True))
    return computing + travel + update

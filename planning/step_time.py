"""How long a step would take by a plan: products, passes over memory, and what travels.

It is an estimate. Its constants are round numbers that bring it near the measurements in docs/benchmarks.md.
"""

import math
from dataclasses import replace
from functools import cache

from planning.peak_memory import frozen_block, memory, recomputed_blocks
from planning.records import Load, MemoryBudget, ModelProfile, Speeds, Team
from system.shares import divide, fixed_shares
from technique import Plain
from tokenizing import packing
from tokenizing.prefixes import REPEAT

EFFICIENCY = 0.7  # the part of a device's best rate that the products of a real model reach
PASSES_OVER_ACTIVATIONS = {False: 4, True: 2}  # in a forward, without and with --compile
KERNELS_A_BLOCK = {False: 50, True: 25}  # likewise
BYTES_A_LOGIT = {False: 8, True: 3}  # that the loss moves in each pass, likewise
BYTES_AN_UPDATE = {False: 44, True: 140}  # moved for each parameter by clipping and AdamW, or by --lean
HOST_MEMORY = 20e9  # bytes a second, for an update that the host makes


def fills_by_tokens(technique: Plain, profile: ModelProfile) -> bool:
    """Whether a planned row holds several conversations. It does not if the user has counted in rows."""
    return profile.packed and not technique.rows_asked() and technique.fills_by_tokens


def tokens_at_once(technique: Plain, load: Load) -> float:
    return load.rows * (load.profile.length if fills_by_tokens(technique, load.profile) else load.profile.usual_length)


@cache
def _padded(lengths: tuple[int, ...], share: int, rows: int, tokens: int, on_card: bool) -> tuple[float, float]:
    """The mean number of micro-batches in a step of `share` rows, and their mean tokens with the loader's padding."""
    firsts = range(0, max(1, len(lengths) - share + 1), share)
    steps = [sorted(lengths[first : first + share], reverse=True) for first in firsts]
    sizes = [
        len(lines) * step[lines[0][0]] for step in steps for lines in packing.micro_batches(step, rows, tokens, on_card)
    ]
    return len(sizes) / len(steps), sum(sizes) / len(sizes)


def micro_batches(technique: Plain, load: Load, rows: int, kind: str) -> tuple[float, float]:
    """How many micro-batches so many rows make on that kind of device, and the tokens that each of them computes."""
    if load.profile.pads and load.profile.some_lengths and rows:
        tokens = load.rows * load.profile.length if fills_by_tokens(technique, load.profile) else 0
        return _padded(load.profile.some_lengths, rows, load.rows, tokens, kind == "cuda")
    sharing, length = load.profile.sharing, load.profile.usual_length
    prefix, own = sharing.between * length, sharing.own * length
    at_once = float(load.rows)
    if fills_by_tokens(technique, load.profile):
        at_once = (tokens_at_once(technique, load) - prefix) / (own + REPEAT * (length - own))
    count = max(1, math.ceil(rows / max(1, at_once) - 1e-9))
    return count, length * sharing.computed(rows, count) / count


def micro_seconds(technique: Plain, load: Load, speeds: Speeds, tokens: float) -> float:
    """The seconds that one rank takes for the forward and backward of so many tokens."""
    cfg, profile, compiled = technique.cfg, load.profile, load.profile.derived.compiled
    blocks, head, length = load.blocks, profile.vocab * profile.width, profile.usual_length
    # Backward has a product for the input and one for the weight.
    passes = 1 if not profile.trains else 2 if cfg.lora else 3
    again = recomputed_blocks(cfg, profile, blocks) if profile.trains else 0
    again_costs = 0.75 if cfg.lora else 1  # a frozen block's last product is not needed again

    # A weight is read for each product. A packed one is first unpacked, and autocast first copies one of 32 bits.
    stored = profile.frozen_bytes if cfg.lora else profile.trained_bytes
    a_weight = stored if stored == profile.bytes_per_number else stored + 2 * profile.bytes_per_number
    weights = (profile.parameters - profile.outside) * (a_weight + (profile.frozen_bytes + 0.5 if cfg.quantize else 0))
    activations = PASSES_OVER_ACTIVATIONS[compiled] * tokens * profile.saved_per_row / profile.length
    products = 2 * tokens * (profile.linear + profile.layers * profile.width * length)
    forward = products / (EFFICIENCY * speeds.products) + (weights + activations) / speeds.memory
    if not technique.keeps_freed_memory:  # each result is then written to new pages, and half of the passes write
        forward += activations / 2 * speeds.a_new_byte
    forward = max(forward / profile.layers, KERNELS_A_BLOCK[compiled] * speeds.launch)
    forward += profile.expert_matrices / profile.layers * speeds.an_expert
    seconds = forward * (passes * blocks + again_costs * again)
    if profile.derived.streamed:  # a block is copied for forward and again for backward, while others compute
        copying = profile.derived.streamed * frozen_block(cfg, profile) / speeds.bus
        seconds = max(forward * blocks, copying) + profile.trains * max(seconds - forward * blocks, copying)
    if passes == 3:  # the new gradient is added to the one that is there
        gradient_bytes = profile.trained_bytes * (profile.trainable - profile.outside)
        seconds += 3 * gradient_bytes * blocks / profile.layers / speeds.memory
    if load.stage == technique.stages - 1:
        chunks = math.ceil(tokens / (profile.derived.loss_rows or 2048))
        a_logit = BYTES_A_LOGIT[compiled and profile.fuses_loss]
        moved = chunks * head * profile.bytes_per_number + a_logit * tokens * profile.vocab
        seconds += passes * (2 * tokens * head / (EFFICIENCY * speeds.products) + moved / speeds.memory)
    if profile.derived.inputs_on_host:
        seconds += 2 * blocks * tokens * profile.width * stored / speeds.bus
    return seconds


def _sampling_seconds(technique: Plain, load: Load, speeds: Speeds, rows: int) -> float:
    """The time to write a step's replies: a forward for each token, if all rows go together and none ends early."""
    if not load.profile.written:
        return 0.0
    forward = replace(load, profile=replace(load.profile, trains=False))
    return load.profile.written * micro_seconds(technique, forward, speeds, rows)


def seconds_alone(technique: Plain, profile: ModelProfile, speeds: Speeds, rows: float) -> float:
    """The time of a step of so many rows on one device that has room for all of it."""
    whole = Load(profile, math.ceil(rows), stage=technique.stages - 1)
    tokens = profile.usual_length * profile.sharing.computed(rows, 1)
    return micro_seconds(technique, whole, speeds, tokens) + _update_bytes(technique, profile) / speeds.memory


def _update_bytes(technique: Plain, profile: ModelProfile) -> int:
    return BYTES_AN_UPDATE[technique.cfg.lean and not profile.derived.compiled] * profile.trainable


def _update_seconds(technique: Plain, load: Load, budget: MemoryBudget, speeds: Speeds) -> float:
    moved = _update_bytes(technique, load.profile)
    if technique.copied_from_host(load.profile, budget.ranks, 1):
        return moved / HOST_MEMORY  # the ranks divide the weights, but share that memory
    share = memory(technique, load, budget)["optimizer"] / max(1, load.profile.optimizer_bytes)
    return min(1, share) * moved / speeds.memory


def computing(technique: Plain, team: Team, loads: list[Load], batch_size: int) -> tuple[float, float]:
    """The seconds of a step's forward and backward on the replica that finishes last, and its micro-batches."""
    setting, replicas = technique.cfg.shares, len(loads) // technique.stages
    chains = [range(first, len(loads), replicas) for first in range(replicas)]

    def of_chain(chain: range, rows: int) -> tuple[float, float]:
        """Micro-batches follow each other at the pace of the slowest stage, once the first is through."""
        rows *= loads[0].profile.replies
        micros, tokens = micro_batches(technique, loads[chain[0]], rows, team.budgets[chain[0]].kind)
        each = [micro_seconds(technique, loads[n], team.speeds[n], tokens) for n in chain]
        sampling = sum(_sampling_seconds(technique, loads[n], team.speeds[n], rows) for n in chain)
        return sampling + sum(each) + (micros - 1) * max(each), micros

    weights = fixed_shares(setting) or [1.0] * replicas
    if setting == "auto" and technique.follows_speeds:
        weights = [1 / of_chain(chain, batch_size)[0] for chain in chains]
    weights = weights if len(weights) == replicas else [1.0] * replicas  # a client's are for its own ranks
    shares = [len(part) for part in divide([1] * min(batch_size, 1024), weights)]
    rows = [math.ceil(share * batch_size / sum(shares)) for share in shares]
    return max(of_chain(chain, count) for chain, count in zip(chains, rows, strict=True))


def traffic(technique: Plain, team: Team, load: Load) -> float:
    """The bytes that the average sender sends in a step."""
    return technique.traffic(load.profile, team.ranks, len(team.workers), load.rows, load.profile.usual_length)


def step_seconds(technique: Plain, team: Team, loads: list[Load]) -> float:
    busy, micros = computing(technique, team, loads, technique.cfg.batch_size)
    sent = traffic(technique, team, loads[0]) if loads[1:] else 0
    copied = technique.copied_from_host(loads[0].profile, len(loads), math.ceil(micros))
    travel = max(sent / each.link + copied / each.bus for each in team.speeds)
    if team.budgets[0].kind == "cuda":  # a CPU's cores do the sending themselves
        travel -= technique.hidden_traffic * min(travel, busy)
    update = max(_update_seconds(technique, *each) for each in zip(loads, team.budgets, team.speeds, strict=True))
    return busy + travel + update

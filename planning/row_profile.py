"""What the planner needs to know of the rows: their lengths, and the prefixes that they share (see prefixes.py)."""

import math
from collections.abc import Sequence
from dataclasses import replace

from config import Config
from control import Ranks
from data import epoch_order
from objective import Objective
from planning.records import RankPlan, RowProfile, Sharing
from system import console
from system.shares import Shares
from technique import Plain
from tokenizing.prefixes import WORTH_IT, Overlaps
from tokenizing.rows import Rows, longest, shortest

SAMPLE_ROWS = 512
# A script's own version of one of these may count on finding every row whole in a micro-batch.
_READ_MICRO_BATCHES = ("build", "batches", "wrap", "gradients", "val_loss")


def _first_rows(rows: Rows, cfg: Config) -> list[int]:
    """The same rows at every start, so that a resumed run decides as it did before."""
    return list(epoch_order(rows, cfg.seed, 0).tolist()[: max(SAMPLE_ROWS, cfg.batch_size)])


def _first_steps(rows: Rows, cfg: Config) -> list[Overlaps]:
    order = _first_rows(rows, cfg)
    return [Overlaps(rows, order[at : at + cfg.batch_size]) for at in range(0, len(order), cfg.batch_size)]


def measure(technique: Plain, objective: Objective, train: Rows | None, val: Rows | None = None) -> RowProfile:
    """Profile the rows. If there are none to look at, they are taken to have the full length."""
    cfg = technique.cfg
    if train is None or technique.secret_data:  # the plan goes to every rank, so it must say nothing of the documents
        full = cfg.seq_len * (2 if objective.reads_pairs else 1)
        return objective.row_profile(RowProfile(full, full))
    most, packed = max(longest(rows) for rows in (train, val) if rows is not None), not train.are_even
    some = tuple(train.lengths[_first_rows(train, cfg)].tolist()) if packed else ()
    least = max(shortest(rows) for rows in (train, val) if rows is not None)
    sharing = shared(cfg, objective, train)
    return objective.row_profile(RowProfile(most, float(train.lengths.mean()), packed, some, sharing, least))


def shared(cfg: Config, objective: Objective, rows: Rows) -> Sharing:
    """What the steps' rows have in common, or nothing if they are to be computed whole."""
    # Dropout draws a mask for each row.
    if cfg.dropout or not objective.lets_rows_share or rows.are_even:
        return Sharing()
    steps = _first_steps(rows, cfg)
    whole, alone = sum(sum(step.whole) for step in steps), sum(sum(step.alone) for step in steps)
    common, later_rows = sum(sum(step.common) for step in steps), sum(len(step.common) - 1 for step in steps)
    if whole < WORTH_IT * (alone - common):
        return Sharing()
    usual = whole / (later_rows + len(steps))
    largest = max(step.room(range(len(step.common))) for step in steps)
    return Sharing(1 - alone / whole, common / max(1, later_rows) / usual, math.ceil(largest))


def for_this_script(found: RowProfile, own: Sequence[str] | None, ranks: Ranks) -> RowProfile:
    """Share no prefixes if the script's `own` functions read micro-batches, or are unknown. All ranks call it."""
    changed = [name for name in own or () if name in _READ_MICRO_BATCHES]
    if found.sharing.step_tokens and changed:
        console.row("prefixes", f"are computed for every row, since this script has its own {', '.join(changed)}")
    return found if all(ranks.peers.gather(own is not None and not changed)) else replace(found, sharing=Sharing())


def show(cfg: Config, rows: Rows, shares: Shares, plans: Sequence[RankPlan]) -> None:
    """The saving that is left once the first steps are divided into shares and micro-batches."""
    steps, computed = _first_steps(rows, cfg), 0
    for step in steps:
        for numbers, plan in zip(step.numbered(step.by_rank(shares.weights)), plans, strict=False):
            share = Overlaps(rows, numbers)
            computed += sum(map(share.distinct, share.by_micro_batch(plan.tokens, plan.micro_batch_size)))
    if (whole := sum(sum(step.whole) for step in steps)) >= WORTH_IT * computed:
        counts = f"{computed / len(steps):,.0f} of a step's {whole / len(steps):,.0f} tokens are computed"
        console.row("prefixes", f"rows that begin alike share that part: {counts} ({whole / computed:.2f} times fewer)")

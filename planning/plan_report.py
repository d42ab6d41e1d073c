"""A plan in words, for --dry-run, --cards and a refusal: memory, disk, traffic and an estimate of the time."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import replace

from config import Config
from data import steps_per_epoch
from errors import UserError
from planning import banner, devices, step_time
from planning.advice import Advice
from planning.choice import Choice
from planning.peak_memory import HEADROOM, disk_bytes
from planning.records import RankPlan
from planning.search import Plan
from running import run_folder
from system import console, launcher
from system.console import plural, row, size
from tokenizing.rows import Rows

LINK_SHARE = 0.2  # of a step; above it, the banner names a cure


def show(chosen: Choice, advice: Advice | None, rows: Rows | None, on_host: Callable[[list[RankPlan]], str]) -> None:
    """Print the plan, or if nothing fits, the plan of the nearest command that does."""
    plan, by_rank, others = chosen.plan, chosen.ranks, chosen.others
    if advice:
        row("too large", _shortfalls(chosen, advice)[0][1])
        if not advice.plan:
            return
        plan, by_rank = advice.plan, advice.plan.of_ranks()
        if advice.command:
            row("command", advice.command)
        row("its plan", str(plan))
        show_layout(plan)
    _show_ranks(by_rank)
    _show_least(plan)
    row("host", on_host(by_rank))
    if plan.team.ranks.rank == 0:
        _show_disk(plan)
    ethernet = "" if launcher.one_pc() else f": {plan.traffic / devices.GIGABIT:.2g} s on gigabit Ethernet"
    row("traffic", f"{size(plan.traffic)} a step from each {plan.technique.sender}{ethernet}")
    row("duration", _duration(plan, rows))
    if others:
        row("next best", f"{others[0]}: {_duration(others[0], rows)}")


def refuse(chosen: Choice, advice: Advice) -> None:
    """End a run that does not fit. If the user has given the micro-batch size, only warn. All ranks call it."""
    if advice.plan and chosen.is_refused:
        rate = _tokens_a_second(advice.plan)
        row("instead", f"the command below would run as {advice.plan}, at about {rate} tokens/s (an estimate)")
        show_layout(advice.plan)
        _show_ranks(advice.plan.of_ranks())
    chosen.plan.team.ranks.peers.gather()  # the first error ends every rank, and those lines must be out by then
    for forced, shortfall in _shortfalls(chosen, advice):
        if not forced:
            launcher.mark(launcher.Mark.TOO_LARGE)
            paste = f"; the command that fits is: {advice.command}" if advice.command else ""
            raise UserError(f"{shortfall}; --micro-batch-size 1 tries it all the same{paste}")
        console.warn(shortfall)


def _shortfalls(chosen: Choice, advice: Advice) -> list[tuple[bool, str]]:
    """For each rank that is too small: whether the user has forced its micro-batches, and what it lacks."""
    why = " (DDP does not pool memory: every rank holds the whole model)" if chosen.plan.technique.whole_model else ""
    cure = "; or ".join(filter(None, [chosen.passed_over, advice.words]))
    return [
        (
            own.forced,
            f"rank {rank} needs {size(HEADROOM * own.total)} with headroom and has {size(own.budget)}{why}; {cure}",
        )
        for rank, own in enumerate(chosen.ranks)
        if not own.fits
    ]


def show_layout(plan: Plan) -> None:
    banner.show_savers(plan.of_ranks())
    if plan.layers:
        row("pipeline", f"layers by stage {' + '.join(map(str, plan.layers))}")


def _show_ranks(by_rank: list[RankPlan]) -> None:
    for rank, own in enumerate(by_rank):
        parts = ", ".join(f"{name} {size(count)}" for name, count in own.parts.items())
        row(f"rank {rank}", f"{size(own.total)} of {size(own.budget)}: {parts}")


def _show_least(plan: Plan) -> None:
    """Print the least memory that would do. A plan uses all that is there, which is faster but not needed."""
    if plan.team.budgets[0].kind != "cuda":
        return
    ranks = range(len(plan.loads))
    held, streamed = (" + ".join(size(plan.least_memory(n, streams)) for n in ranks) for streams in (False, True))
    if any(load.profile.derived.streamed for load in plan.loads):
        held = streamed
    more = f", or {streamed} with the frozen weights streamed from RAM" if streamed != held else ""
    row("at least", f"more slowly, it would run in {held} of free GPU memory{more}")


def _show_disk(plan: Plan) -> None:
    technique, profile = plan.technique, plan.loads[0].profile
    one, whole = disk_bytes(technique, profile, len(plan.team.workers))
    needed, free = run_folder.disk_needed(technique, one, whole), run_folder.disk_free(technique.cfg.folder)
    row("disk", f"{size(needed)} of {size(free)} free: a checkpoint is {size(one)}, the model {size(whole)}")
    if lacking := run_folder.disk_shortfall(technique, one, whole, 4 * profile.trainable):
        row("no room", lacking)


def _tokens_a_second(plan: Plan) -> str:
    rate = plan.tokens_a_second
    return f"{float(f'{rate:.2g}'):,.0f}" if rate >= 10 else f"{rate:.2g}"


def _duration(plan: Plan, rows: Rows | None) -> str:
    profile = plan.loads[0].profile
    tokens, span = _work(plan.technique.cfg, rows, profile.length)
    if rows is not None and plan.technique.cfg.prompt_reader:  # the rows lack the replies that the model will write
        tokens *= profile.replies * profile.usual_length / rows.lengths.mean()
    seconds = tokens / plan.tokens_a_second
    hours = f"{seconds / 3600:,.{1 if seconds < 36_000 else 0}f} hours"
    taken = hours if seconds >= 3600 else console.duration(seconds)
    return f"about {_tokens_a_second(plan)} tokens/s, and {taken} {span} (an estimate)"


def _work(cfg: Config, rows: Rows | None, length: int) -> tuple[float, str]:
    """The tokens to give a time for, and the words for them. --cards may have no rows, and no number of steps."""
    if rows is not None and cfg.finds_its_length:
        return float(rows.lengths.sum()), f"an epoch of {plural(steps_per_epoch(rows, cfg.batch_size), 'step')}"
    if not cfg.max_steps:
        return 1e6, "for each million tokens"
    a_step = cfg.batch_size * length if rows is None else rows.lengths.sum() / steps_per_epoch(rows, cfg.batch_size)
    return float(cfg.max_steps * a_step), f"for {plural(cfg.max_steps, 'step')}"


def show_link(plan: Plan, rows: int) -> None:
    """The link's speed, and the batch size that would cure a slow one, for data of so many rows. All ranks call it."""
    technique, ranks = plan.technique, plan.team.ranks
    if not ranks.link_speed:
        return
    text = f"{size(ranks.link_speed)}/s between the ranks"
    if technique.all_reduces_each_step:
        team = replace(plan.team, speeds=devices.rough_speeds(ranks, plan.loads[0].profile, seconds=0.03))
        sending = plan.traffic / ranks.link_speed

        def share(batch_size: int) -> float:
            return sending / (sending + step_time.computing(technique, team, plan.loads, batch_size)[0])

        if (now := share(min(technique.cfg.batch_size, rows))) > LINK_SHARE:
            sizes = range(ranks.size, math.ceil(rows / ranks.size) * ranks.size + 1, ranks.size)
            cure = "no --batch-size cures that with so little data, but --local-steps 50 would"
            if (enough := bisect(sizes, False, key=lambda each: share(each) <= LINK_SHARE)) < len(sizes):
                cure = f"--batch-size {sizes[enough]} would bring that under a fifth"
            text += f"; the all-reduce would take about {now:.0%} of a step, and {cure}"
    row("link", text)

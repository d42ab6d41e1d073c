"""--dry-run: the plan in words. Memory, disk, traffic and an estimate of the time."""

from collections.abc import Callable

from control import Ranks
from data import steps_per_epoch
from job import Job
from planning import banner, memory_plan
from planning.choice import Choice
from planning.memory_plan import disk_bytes, shortfall
from planning.pace import GIGABIT, step_seconds
from planning.records import ModelProfile, Plan
from planning.ways import Way
from running import disk_space
from system import console, launcher, memory
from system.console import plural, row, size
from technique import Plain


def show(job: Job, needs: ModelProfile, plans: list[Plan], choice: Choice | None = None) -> None:
    cfg, ranks = job.cfg, job.ranks
    nodes, epoch = ranks.peers.gather(ranks.peers.node), steps_per_epoch(job.train, cfg.batch_size)
    tokens = float(job.train.lengths.sum()) * (1 if cfg.finds_its_length else cfg.max_steps / epoch)
    span = "an epoch" if cfg.finds_its_length else f"for {plural(cfg.max_steps, 'step')}"

    def show_plans(technique: Plain, needs: ModelProfile, plans: list[Plan], sent: float) -> None:
        show_ranks(plans)
        here = sum(plan.host for plan, node in zip(plans, nodes, strict=False) if node == ranks.peers.node)
        row("host", f"{size(here)} on this PC, of {size(memory.free_host_memory())} free")
        if ranks.rank == 0:
            disk_row(technique, needs, len(job.workers))
        traffic_row(technique, sent, not launcher.one_pc())

    def show_way(way: Way) -> None:
        show_plans(way.technique, way.loads[0].needs, way.plans(), way.traffic)
        row("duration", timed(way, tokens, span))

    if choice and choice.instead:
        show_refusal(choice, show_way)
    else:
        show_plans(job.technique, needs, plans, job.bytes_per_step)
        if choice and choice.way:
            show_least(choice.way)
            time_rows(choice.way, choice.others, tokens, span)
        else:
            row("duration", f"roughly {console.duration(step_seconds(job, needs) * cfg.max_steps)}, plus communication")
            shortfall_rows(job.technique, plans)
    if ranks.device.type == "cpu":
        row("on a GPU", "memory and time differ from this plan for a CPU; --cards 24,12 plans for cards of those sizes")


def show_refusal(choice: Choice, show_way: Callable[[Way], None]) -> None:
    """Why nothing fits, and then the plan of the nearest command that does, in place of the impossible one."""
    rank, plan = next((rank, plan) for rank, plan in enumerate(choice.plans) if plan.advice)
    row("too large", shortfall(choice.technique, rank, plan))
    if choice.instead and (way := choice.instead.way):
        if choice.instead.command:
            row("command", choice.instead.command)
        row("its plan", str(way))
        show_layout(way)
        show_way(way)


def refuse_if_too_large(choice: Choice, ranks: Ranks) -> None:
    if not choice.instead:
        return
    if (way := choice.instead.way) and any(plan.advice and plan.chosen for plan in choice.plans):
        row("instead", f"the command below would run as {way}, at about {tokens_a_second(way)} tokens/s (an estimate)")
        show_layout(way)
        show_ranks(way.plans())
    ranks.peers.gather()  # the first error ends every rank, and those lines must be out by then
    memory_plan.refuse_if_too_large(choice.technique, choice.plans, choice.instead.command)


def show_layout(way: Way) -> None:
    banner.show_inputs(way.plans())
    if way.layers:
        row("pipeline", f"layers by stage {' + '.join(map(str, way.layers))}")


def tokens_a_second(way: Way) -> str:
    rate = way.tokens_a_second
    return f"{float(f'{rate:.2g}'):,.0f}" if rate >= 10 else f"{rate:.2g}"


def timed(way: Way, tokens: float, span: str) -> str:
    seconds = tokens / way.tokens_a_second
    taken = (
        f"{seconds / 3600:,.{1 if seconds < 36_000 else 0}f} hours" if seconds >= 3600 else console.duration(seconds)
    )
    return f"about {tokens_a_second(way)} tokens/s, and {taken} {span} (an estimate)"


def time_rows(way: Way, others: list[Way], tokens: float, span: str) -> None:
    row("duration", timed(way, tokens, span))
    if others:
        row("next best", f"{others[0]}: {timed(others[0], tokens, span)}")


def show_ranks(plans: list[Plan]) -> None:
    for rank, plan in enumerate(plans):
        parts = ", ".join(f"{name} {size(count)}" for name, count in plan.parts.items())
        row(f"rank {rank}", f"{size(sum(plan.parts.values()))} of {size(plan.budget)}: {parts}")


def show_least(way: Way) -> None:
    """A plan uses the memory that is there, since that is faster. Nobody should conclude that it needs as much."""
    if way.team.rooms[0].kind != "cuda":
        return
    held, streamed = (
        " + ".join(size(way.least_memory(rank, streams)) for rank in range(len(way.loads))) for streams in (False, True)
    )
    if any(load.needs.derived.streamed for load in way.loads):
        held = streamed
    more = f", or {streamed} with the frozen weights streamed from RAM" if streamed != held else ""
    row("at least", f"more slowly, it would run in {held} of free GPU memory{more}")


def disk_row(technique: Plain, needs: ModelProfile, workers: int) -> None:
    one, whole = disk_bytes(technique, needs, workers)
    needed, free = disk_space.needed(technique, one, whole), disk_space.free(technique.cfg.folder)
    row("disk", f"{size(needed)} of {size(free)} free: a checkpoint is {size(one)}, the model {size(whole)}")
    if lacking := disk_space.shortfall(technique, one, whole, 4 * needs.trainable):
        row("no room", lacking)


def traffic_row(technique: Plain, sent: float, between_pcs: bool = True) -> None:
    ethernet = f": {sent / GIGABIT:.2g} s on gigabit Ethernet" if between_pcs else ""
    row("traffic", f"{size(sent)} a step from each {technique.sender}{ethernet}")


def shortfall_rows(technique: Plain, plans: list[Plan]) -> None:
    for rank, plan in enumerate(plans):
        if plan.advice:
            row("too large", shortfall(technique, rank, plan))

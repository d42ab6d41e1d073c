"""After a rank has run out of memory, the ranks start again, and that rank's plan must take less than it did."""

from dataclasses import replace

from control import Ranks
from planning import choice, memory_plan
from planning.choice import Choice, Request
from planning.records import Plan
from system import console, restart
from system.restart import Recovery


def _beyond_the_runtime(plan: Plan) -> int:
    """The runtime is measured afresh at each start, so it cannot be compared with an earlier plan's."""
    return sum(plan.parts.values()) - plan.parts["runtime"]


def choose(request: Request, ranks: Ranks, workers: list[list[int]], usual_length: float) -> Choice:
    """The planner's choice, within what earlier starts have shown to be too much. All ranks call it."""
    note, peers = restart.note(), ranks.peers
    if note.why:
        console.row("chosen", note.why)
    within, is_leaner = (None, False) if note.ran_out is None else _leaner(request, ranks, workers, usual_length)
    chosen = within or choice.for_these_ranks(request, ranks, workers, usual_length)
    if note.ran_out is not None:
        outcome = (
            "the run goes on with a plan that needs less" if is_leaner else "no plan needs less, so it tries again"
        )
        console.warn(f"rank {note.ran_out} ran out of memory; {outcome}")
    if all(peers.gather(peers.may_restart)):
        planned, mine = list(map(_beyond_the_runtime, chosen.plans)), chosen.plans[ranks.rank]
        is_at_its_least = note.ran_out is not None and not is_leaner
        on_host, by_choice = ranks.device.type == "cpu", request.technique.cfg.compile and not request.asked.compile
        peers.recovery = Recovery(planned, mine.parts["activations"], on_host, is_at_its_least)
        peers.recovery.may_stop_compiling = by_choice
    return chosen


def _leaner(
    request: Request, ranks: Ranks, workers: list[list[int]], usual_length: float
) -> tuple[Choice | None, bool]:
    """Nobody knows how much was missing. So try to save half of the activations, then ever less, and then nothing.

    Returns the choice, and whether it saves anything.
    """
    note = restart.note()
    me = note.first_number(ranks.rank)
    budgets = [room.budget for room in memory_plan.budgets(request.technique, request.needs, ranks)]
    for less in (1 + note.activations // 2, 1 + note.activations // 8, 1, 0):
        limit = note.limits.get(str(me))
        limit = limit and limit - less * (me == note.ran_out)
        chosen = choice.for_these_ranks(replace(request, limit=limit, advises=False), ranks, workers, usual_length)
        if not any(plan.advice for plan in chosen.plans):
            # The allocator is capped at a plan's budget, and must still have all that is free.
            plans = [replace(plan, budget=budget) for plan, budget in zip(chosen.plans, budgets, strict=True)]
            return replace(chosen, plans=plans, why=chosen.why and f"rank {note.ran_out} ran out of memory"), less > 0
    return None, False

"""The planner, for a run, a teacher and --cards alike.

If the job fits as the flags have it, it runs so, and else by the fastest plan that fits. Unlike cards measure a model a
little differently, and each PC may have flags of its own, so every rank searches by itself and then they agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from control import Ranks
from planning import devices, search, step_time
from planning.peak_memory import HEADROOM
from planning.records import ModelProfile, RankPlan, Team
from planning.search import Plan
from system import console, hardware, restart
from system.console import row, size
from system.memory import free_host_memory, host_memory_in_use
from system.restart import Recovery
from technique import Plain


@dataclass(frozen=True)
class Request:
    """What is to be planned."""

    technique: Plain  # the one that the flags name
    profile: ModelProfile
    own: Sequence[str] | None = ()  # the strategy's entries that the script has changed; None if it did not say
    may_leave_out: bool = False  # whether the ranks could start again with fewer cards
    wants_times: bool = False  # whether to time the plan and its rivals, even if the flags fit as they are

    def obstacle(self, plan: Plan) -> str:
        """Why this script cannot take that plan, if it cannot."""
        if plan.technique.chosen and self.own is None:
            return "this script does not tell prepare() which functions it has changed, so it is not split"
        clash = [name for name in self.own or () if name in (*plan.technique.replaces, *plan.technique.assumes)]
        if plan.technique.chosen and clash:
            return f"a split would replace this script's own {', '.join(clash)}, so it is not split"
        return "these ranks cannot restart, so none is left out" if plan.left_out and not self.may_leave_out else ""


@dataclass(frozen=True)
class Choice:
    plan: Plan  # if nothing fits, that of the flags as they are
    ranks: list[RankPlan]  # each as that rank has planned it
    others: list[Plan] = field(default_factory=list)  # that fit too, the fastest first
    why: str = ""  # the reason why the flags as they are would not do
    passed_over: str = ""  # a better plan that this script cannot take, and the reason

    @property
    def fits(self) -> bool:
        return all(each.fits for each in self.ranks)

    @property
    def is_refused(self) -> bool:
        """A micro-batch size that the user has given is tried even if it does not seem to fit."""
        return any(not (each.fits or each.forced) for each in self.ranks)

    def for_the_job(self) -> dict[str, Any]:
        """The fields of Job that follow from the plan, for this rank."""
        plan, technique, ranks = self.plan, self.plan.technique, self.plan.team.ranks
        mine, profile = self.ranks[ranks.rank], plan.loads[ranks.rank].profile
        shares = technique.shares(ranks, plan.team.workers)
        shares.by_prefix = profile.derived.shares_prefixes
        return {
            "technique": technique,
            "derived": replace(profile.derived, chosen=technique.chosen),
            "parameters": profile.parameters,
            "micro_batch_size": mine.micro_batch_size,
            "micro_batch_tokens": mine.tokens,
            "planned_memory": mine.total,
            "memory_budget": mine.budget,
            "layers": mine.layers,
            "shares": shares,
            "bytes_per_step": int(step_time.traffic(technique, plan.team, plan.loads[ranks.rank])),
        }

    def show(self) -> None:
        if self.why:
            fastest = f"the fastest of {len(self.others) + 1} ways that fit" if self.others else "the one way that fits"
            row("chosen", f"{self.plan}: {fastest}, since {self.why}")
        if self.passed_over and self.fits:
            row("not chosen", self.passed_over)


def choose(request: Request, flagged: Choice, team: Team) -> Choice:
    """Keep `flagged`, the plan for the flags as they are, if it fits, or else take the fastest. All ranks call it."""
    plans = [plan for plan in search.all_plans(request.technique, request.profile, team) if not plan.host_shortfall]
    plans.sort(key=lambda plan: plan.cost)
    flagged = replace(flagged, plan=replace(flagged.plan, team=team))
    if flagged.fits:
        return replace(flagged, others=[plan for plan in plans if plan.key != flagged.plan.key])
    told = team.ranks.peers.gather({plan.key: plan.cost for plan in plans if not request.obstacle(plan)})
    common = [plan for plan in plans if all(plan.key in costs for costs in told)]
    common.sort(key=lambda plan: (max(costs[plan.key] for costs in told), plan.key))
    passed_over = ""
    if plans and (obstacle := request.obstacle(best := plans[0])):
        how = "start only the other ranks" if best.left_out else f"give {' '.join(best.technique.chosen)}"
        passed_over = f"{best}, which would {'be faster' if common else 'fit'}: {obstacle}; {how} to take it"
    if not common:
        return replace(flagged, passed_over=passed_over)
    rank, short = next((rank, each) for rank, each in enumerate(flagged.ranks) if not each.fits)
    how = (" ".join(request.technique.flags()) or "plain DDP") if flagged.ranks[1:] else "without that it"
    why = f"{how} needs {size(HEADROOM * short.total)} on rank {rank}, which has {size(short.budget)}"
    return Choice(common[0], common[0].of_ranks(), common[1:], why, passed_over)


def for_cards(request: Request, team: Team) -> Choice:
    """What a run would choose on cards that are not here."""
    flagged = search.as_flagged(request.technique, request.profile, team)
    return choose(request, Choice(flagged, flagged.of_ranks()), team)


def for_ranks(request: Request, ranks: Ranks, workers: list[list[int]], limit: int | None = None) -> Choice:
    """Plan for the ranks that are here. All call it, and all get LeaveOut if the run should go on with only some."""
    technique, profile = request.technique, request.profile
    technique.open_groups(profile, ranks, workers)
    team = devices.team_of_ranks(technique, profile, ranks, workers, limit)
    flagged = Choice(*_agreed(search.as_flagged(technique, profile, team), profile, "cheap"))
    if flagged.fits and not request.wants_times:
        return flagged
    chosen = choose(request, flagged, devices.timed(team, technique.cfg, profile))
    if not chosen.why:
        return chosen
    if (plan := chosen.plan).left_out:
        left_out = ", ".join(map(str, plan.left_out))
        raise restart.LeaveOut(plan.team.members, f"leaving out rank {left_out}: the fastest way, since {chosen.why}")
    if plan.technique is not technique:
        plan.technique.open_groups(profile, ranks, workers)
    if plan.technique.groups and ranks.device.type == "cuda":  # NCCL has just taken buffers for them
        team = replace(team, budgets=devices.budgets(technique.cfg, ranks, limit))
        plan = search.fastest(plan.technique, profile, devices.timed(team, technique.cfg, profile)) or plan
    plan, by_rank = _agreed(plan, profile, "all")
    # Every rank has found that this plan fits. Taking another rank's cut may cost one a little of its headroom.
    return replace(chosen, plan=plan, ranks=[replace(each, fits=True) for each in by_rank])


def _agreed(plan: Plan, profile: ModelProfile, savers: search.Savers) -> tuple[Plan, list[RankPlan]]:
    """Gather each rank's part of the plan. A split model also needs one size of micro-batch and one cut on all."""
    technique, ranks = plan.technique, plan.team.ranks
    gather = ranks.peers.gather
    if not technique.whole_model:
        if (rows := min(gather(plan.loads[0].rows))) != plan.loads[0].rows:
            plan = search.in_lockstep(technique, profile, plan.team, rows, savers)
        if (layers := gather(plan.layers)[0]) != plan.layers:
            plan = search.in_lockstep(technique, profile, plan.team, rows, savers, layers)
    told = [RankPlan(**each) for each in gather(vars(plan.of_rank(ranks.rank)))]
    if not technique.whole_model:  # if one rank counts conversations in rows, all do
        told = [replace(own, tokens=min(each.tokens for each in told)) for own in told]
    loads = [
        replace(x.saving(**own.savers), rows=own.micro_batch_size) for x, own in zip(plan.loads, told, strict=True)
    ]
    return replace(plan, loads=loads), told


def for_a_run(request: Request, ranks: Ranks, workers: list[list[int]]) -> Choice:
    """Plan a run, in less memory if an earlier start of this command ran out of it. All ranks call it."""
    note, peers = restart.note(), ranks.peers
    if note.why:
        row("chosen", note.why)
    within, is_leaner = (None, False) if note.ran_out is None else _leaner(request, ranks, workers)
    chosen = within or for_ranks(request, ranks, workers)
    if note.ran_out is not None:
        then = "the run goes on with a plan that needs less" if is_leaner else "no plan needs less, so it tries again"
        console.warn(f"rank {note.ran_out} ran out of memory; {then}")
    mine, on_host = chosen.ranks[ranks.rank], ranks.device.type == "cpu"
    needed, free = mine.host - host_memory_in_use(), free_host_memory() // hardware.local_size()
    if not on_host and needed > free:
        console.warn(f"rank {ranks.rank} needs {size(needed)} of host memory beside its device; {size(free)} is free")
    if all(peers.gather(peers.may_restart)):
        # The runtime is measured afresh at each start, so it cannot be compared with an earlier plan's.
        planned = [each.total - each.parts["runtime"] for each in chosen.ranks]
        is_at_its_least = note.ran_out is not None and not is_leaner
        peers.recovery = Recovery(planned, mine.parts["activations"], on_host, is_at_its_least)
        peers.recovery.may_stop_compiling = request.profile.derived.compiled and not request.technique.cfg.compile
    return chosen


def _leaner(request: Request, ranks: Ranks, workers: list[list[int]]) -> tuple[Choice | None, bool]:
    """A choice for after a rank has run out of memory, and whether it saves anything.

    Nobody knows how much was missing. So try to save half of the activations, then ever less, and then nothing.
    """
    note = restart.note()
    me = note.first_number(ranks.rank)
    budgets = devices.budgets(request.technique.cfg, ranks)
    for less in (1 + note.activations // 2, 1 + note.activations // 8, 1, 0):
        limit = note.limits.get(str(me))
        if (chosen := for_ranks(request, ranks, workers, limit and limit - less * (me == note.ran_out))).fits:
            # The allocator is capped at a plan's budget, and must still have all that is free.
            by_rank = [replace(each, budget=budget.total) for each, budget in zip(chosen.ranks, budgets, strict=True)]
            return replace(chosen, ranks=by_rank, why=chosen.why and f"rank {note.ran_out} ran out of memory"), less > 0
    return None, False

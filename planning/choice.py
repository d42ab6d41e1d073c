"""The planner's choice. If the job fits as the flags have it, it runs so, and else in the fastest way that fits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from config import Config
from control import Ranks
from planning import advice, memory_plan, pace, ways
from planning.estimate import Team
from planning.peak_memory import HEADROOM, in_passing
from planning.records import ModelProfile, Plan, Speeds
from planning.ways import Way
from system import hardware, restart
from system.console import row, size
from technique import Plain


@dataclass(frozen=True)
class Request:
    """What is to be planned."""

    asked: Config  # the flags as they were typed
    technique: Plain  # the one that they name, with the flags completed
    needs: ModelProfile
    profile: Callable[[Config], ModelProfile]  # measures the model for other flags
    own: Sequence[str] | None = ()  # the strategy's entries that the script has changed; None if it did not say
    may_leave_out: bool = True
    resumes: bool = False
    limit: int | None = None  # the most that this rank's plan may take beyond its runtime, since it once ran out
    advises: bool = True  # whether to look for other flags if nothing fits

    def obstacle(self, way: Way) -> str:
        """Why this script cannot take that way, if it cannot."""
        if way.technique.chosen and self.own is None:
            return "this script does not tell prepare() which functions it has changed, so it is not split"
        clash = [name for name in self.own or () if name in (*way.technique.replaces, *way.technique.assumes)]
        if way.technique.chosen and clash:
            return f"a split would replace this script's own {', '.join(clash)}, so it is not split"
        return "these ranks cannot restart, so none is left out" if way.left_out and not self.may_leave_out else ""


@dataclass(frozen=True)
class Choice:
    technique: Plain
    plans: list[Plan]  # by rank; if nothing fits, those of the flags as they are, with the advice
    way: Way | None = None  # it is worked out only where a time is needed
    others: list[Way] = field(default_factory=list)  # that fit too, the fastest first
    why: str = ""  # the flags as they are would not do
    passed_over: str = ""  # a better way that this script cannot take, and the reason
    instead: advice.Advice | None = None  # if nothing fits

    def show(self) -> None:
        if self.why and self.way:
            fastest = f"the fastest of {len(self.others) + 1} ways that fit" if self.others else "the one way that fits"
            row("chosen", f"{self.way}: {fastest}, since {self.why}")
        if self.passed_over:
            row("not chosen", self.passed_over)


def _why(technique: Plain, plans: list[Plan]) -> str:
    rank, plan = next((rank, plan) for rank, plan in enumerate(plans) if plan.advice)
    needed, how = size(HEADROOM * sum(plan.parts.values())), " ".join(technique.flags()) or "plain DDP"
    return f"{how if plans[1:] else 'without that it'} needs {needed} on rank {rank}, which has {size(plan.budget)}"


def choose(request: Request, team: Team, plans: list[Plan], gather: Callable[..., list[dict[str, float]]]) -> Choice:
    """`plans` are for the flags as they are. All ranks call it, and `gather` makes them take the same way."""
    technique, needs = request.technique, request.needs
    fitting = [way for way in ways.fitting_the_devices(technique, needs, team) if not way.host_shortfall]
    fitting.sort(key=ways.weight)
    if not any(plan.advice for plan in plans):
        way = ways.of_plans(technique, needs, team, plans)
        return Choice(technique, plans, way, [other for other in fitting if other.key != way.key])

    # Unlike cards measure the model a little differently, and each PC may have flags of its own.
    told = gather({way.key: ways.weight(way) for way in fitting if not request.obstacle(way)})
    common = [way for way in fitting if all(way.key in each for each in told)]
    common.sort(key=lambda way: (max(each[way.key] for each in told), way.key))
    passed_over = ""
    if fitting and (obstacle := request.obstacle(best := fitting[0])):
        how = "start only the other ranks" if best.left_out else f"give {' '.join(best.technique.chosen)}"
        passed_over = f"{best}, which would {'be faster' if common else 'fit'}: {obstacle}; {how} to take it"
    if common:
        return Choice(
            common[0].technique, common[0].plans(), common[0], common[1:], _why(technique, plans), passed_over
        )
    if not request.advises:
        return Choice(technique, plans)
    instead = advice.advise(
        request.asked,
        technique.cfg,
        needs,
        team,
        request.profile,
        lambda way: not request.obstacle(way),
        request.resumes,
    )
    words = f"{passed_over}; or {instead.words}" if passed_over else instead.words
    return Choice(technique, [replace(plan, advice=plan.advice and words) for plan in plans], instead=instead)


def _measured_team(request: Request, ranks: Ranks, workers: list[list[int]], usual_length: float) -> Team:
    technique, needs = request.technique, request.needs
    rooms = memory_plan.budgets(technique, needs, ranks, request.limit)
    passing = in_passing(technique.cfg, needs)
    rooms = [replace(room, host=room.host - passing // sum(x.pc == room.pc for x in rooms)) for room in rooms]
    speeds = [Speeds(*each) for each in ranks.peers.gather(list(vars(pace.measured_speeds(ranks, needs)).values()))]
    speeds = pace.evened_out(speeds, technique.cfg.shares == "equal")
    return Team(ranks, list(range(ranks.size)), rooms, speeds, workers, usual_length)


def for_these_ranks(request: Request, ranks: Ranks, workers: list[list[int]], usual_length: float) -> Choice:
    """All ranks call it. It raises LeaveOut on all of them if the run should go on with only some."""
    technique, needs, gather = request.technique, request.needs, ranks.peers.gather
    technique.open_groups(needs, ranks, workers)
    mine = memory_plan.fit(technique, needs, ranks, usual_length, request.limit)
    plans = [Plan(**each) for each in gather(vars(mine))]
    if not any(plan.advice for plan in plans) and (not technique.cfg.dry_run or technique.cfg.show_rows):
        return Choice(technique, plans)
    has_own_card = ranks.device.type != "cuda" or hardware.local_size() <= torch.cuda.device_count()
    request = replace(request, may_leave_out=all(gather(ranks.peers.may_restart and has_own_card)))
    choice = choose(request, _measured_team(request, ranks, workers, usual_length), plans, gather)
    if not (choice.why and (way := choice.way)):
        return choice
    if way.left_out:
        left_out = ", ".join(map(str, way.left_out))
        raise restart.LeaveOut(way.team.members, f"leaving out rank {left_out}: the fastest way, since {choice.why}")
    if way.technique is not technique:
        way.technique.open_groups(needs, ranks, workers)
    if way.technique.groups and ranks.device.type == "cuda":  # NCCL has just taken buffers for them
        team = replace(way.team, rooms=_measured_team(request, ranks, workers, usual_length).rooms)
        way = ways.arrange(way.technique, needs, team) or way
    if not way.technique.whole_model:
        way = _in_step(way, needs, ranks)
    mine = way.plan(ranks.rank)
    plans = [Plan(**each) for each in gather(vars(mine))]
    if not way.technique.whole_model:  # if one rank counts conversations in rows, all do
        plans = [replace(plan, tokens=min(each.tokens for each in plans)) for plan in plans]
    shown = replace(ways.of_plans(way.technique, needs, way.team, plans), seconds=way.seconds)
    return replace(choice, plans=plans, way=shown)


def _in_step(way: Way, needs: ModelProfile, ranks: Ranks) -> Way:
    """The ranks of a split model need one size of micro-batch and one cut, whatever each has worked out."""
    rows, layers = min(ranks.peers.gather(way.loads[0].rows)), ranks.peers.gather(way.layers)[0]
    if (rows, layers) == (way.loads[0].rows, way.layers):
        return way
    loads = [
        replace(load, rows=rows, layers=memory_plan.place(way.team.rooms, rank, layers)[1])
        for rank, load in enumerate(way.loads)
    ]
    return ways.in_lockstep(way.technique, needs, way.team, rows, layers) or replace(way, loads=loads, layers=layers)

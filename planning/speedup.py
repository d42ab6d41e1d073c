"""Whether the other PCs make a run faster than the first one alone, from the measured link and cards."""

from contextlib import suppress
from dataclasses import replace

from config import Config
from errors import UserError
from planning import advice, devices, search
from planning.records import ModelProfile, Team
from planning.search import Plan
from planning.technique_choice import technique_for
from system import console, launcher

WORTH_IT = 1.1  # the estimate is no finer than this
LOCAL_STEPS: advice.Values = {"local_steps": 50, "compress": "none"}


def show(asked: Config, plan: Plan) -> None:
    """Print whether the other PCs speed the run up. `asked` has the flags as typed. All ranks call it."""
    ranks, profile = plan.team.ranks, plan.loads[0].profile
    first = [rank for rank, budget in enumerate(plan.team.budgets) if not budget.pc]
    if plan.technique.own_data or len(first) == ranks.size:  # clients take part for their data
        return
    pcs = [f"PC {pc}" for pc in sorted(set(ranks.peers.gather(launcher.pc())))]
    timed = replace(plan, team=replace(plan.team, speeds=devices.rough_speeds(ranks, profile, seconds=0.3)))
    console.row("speed-up", ranks.peers.from_rank_0(lambda: verdict(asked, timed, first, pcs[0], ", ".join(pcs[1:]))))


def verdict(asked: Config, plan: Plan, ranks_of_the_first: list[int], first: str, others: str) -> str:
    cfg, profile, alone = plan.technique.cfg, plan.loads[0].profile, plan.team.only(ranks_of_the_first)
    alone = replace(alone, speeds=[replace(each, link=devices.LINK) for each in alone.speeds])
    unsplit = {name: getattr(Config, name) for name in advice.OF_THE_HARDWARE}
    if not (baseline := _seconds(cfg, unsplit, profile, alone)):
        return f"the model fits only with {others}"
    if (gain := baseline / plan.seconds) >= WORTH_IT:
        return f"about {gain:.1f} times as fast with {others} (an estimate)"
    words = "slower" if gain < 1 / WORTH_IT else "no faster"
    words += f" with {others}: about {gain:.2g} times the speed of {first} alone"
    lora = advice.with_adapters(profile, 16 * profile.lora_sides, lora=False)
    cures = [(LOCAL_STEPS, profile), (LOCAL_STEPS | {"outer_bits": 1}, profile)]
    if not cfg.lora:
        cures = [cures[0], ({"lora": 16}, lora), cures[1], (cures[1][0] | {"lora": 16}, lora)]
    for values, changed in cures:
        together, by_itself = (_seconds(cfg, unsplit | values, changed, team) for team in (plan.team, alone))
        if together and (gain := (by_itself or baseline) / together) >= WORTH_IT:
            flags = {name: value for name, value in (asked.typed_flags | values).items() if name not in unsplit}
            command = advice.command({name: value for name, value in flags.items() if value != "none"})
            return f"{words}; this changes the result, and on {first} would make it {gain:.1f} times: {command}"
    return f"{words}; no flag would make it pay, so drop --nnodes"


def _seconds(cfg: Config, values: advice.Values, profile: ModelProfile, team: Team) -> float | None:
    """The time of a step by the best plan with these flags. None if they do not combine, or nothing fits."""
    with suppress(UserError):
        plans = search.all_plans(technique_for(advice.with_flags(cfg, values)), profile, team)
        return min((plan.seconds for plan in plans if not plan.host_shortfall), default=None)
    return None

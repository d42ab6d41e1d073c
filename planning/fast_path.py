"""Whether a run goes through torch.compile. That keeps the result, so the planner decides unless a flag does."""

from dataclasses import replace

from control import Ranks
from data import steps_per_epoch
from errors import UserError
from flags import card_models
from modeling import compiling
from objective import Objective
from planning import devices, step_time
from planning.records import ModelProfile
from system import console, restart
from technique import Plain
from tokenizing.rows import Rows

START_UP_SECONDS = 60  # to compile a block's forward and backward, the loss and the update; an estimate
USUAL_EPOCHS = 3  # what --epochs auto is expected to take
NEEDS = "it needs gcc, g++ and Python's headers (python3-dev), and an RTX 20xx or a later card"


def pays(technique: Plain, objective: Objective, profile: ModelProfile, rows: Rows | None, cards: int) -> bool:
    """Whether the run can be compiled, and is long enough to win the compiler's start-up back.

    The speeds are those of a typical card and are not measured, so that a resumed run decides as it did before.
    """
    cfg = technique.cfg
    # Opacus cannot follow a compiled block. Without recomputation, a run that fits might no longer fit when compiled.
    if cfg.no_compile or technique.secret_data or not (profile.trains and profile.can_recompute and objective.compiles):
        return False
    steps = cfg.max_steps or float("inf")
    if rows and cfg.finds_its_length:
        steps = min(steps, USUAL_EPOCHS * steps_per_epoch(rows, cfg.batch_size))
    speeds, share = devices.speeds_of(card_models.MODELS[card_models.TYPICAL].memory), cfg.batch_size / cards
    both = (replace(profile, derived=replace(profile.derived, compiled=on)) for on in (False, True))
    plain, fast = (step_time.seconds_alone(technique, each, speeds, share) for each in both)
    return steps * (plain - fast) > START_UP_SECONDS


def choose(technique: Plain, objective: Objective, profile: ModelProfile, rows: Rows, ranks: Ranks) -> bool:
    """Whether this rank compiles. All ranks call it."""
    cfg, on_card = technique.cfg, ranks.device.type == "cuda"
    # If the compiler fails in the middle of a step, the ranks start again without it. A notebook cannot do that.
    may_try = on_card and ranks.peers.may_restart
    wanted = cfg.compile or (may_try and pays(technique, objective, profile, rows, ranks.size))
    failure = (restart.note().compile_failure or compiling.failure(ranks.device)) if wanted and on_card else ""
    if failure and cfg.compile:
        raise UserError(f"--compile failed ({failure}); {NEEDS}, so install those or drop the flag")
    # The compiled update of --lean rounds differently, and replicas must not drift apart. So all compile, or none.
    agreed, failures = zip(*ranks.peers.gather([wanted, failure]), strict=True)
    if failure := next(filter(None, failures), ""):
        console.warn(f"torch.compile failed ({failure}), so the run goes on without it, more slowly; {NEEDS}")
    elif all(agreed) and not cfg.compile:
        show()
    return cfg.compile or (all(agreed) and not failure)


def show() -> None:
    console.row("compile", "torch.compile takes about a minute, which this run wins back; --no-compile turns it off")

"""Whether a run goes through torch.compile. That keeps the result, so the planner decides unless a flag does."""

from dataclasses import replace

from control import Ranks
from data import steps_per_epoch
from errors import UserError
from modeling import compiling
from planning import estimate, pace
from planning.records import ModelProfile
from planning.technique_choice import technique_for
from system import console, restart
from technique import Plain
from tokenizing.rows import Rows

START_UP_SECONDS = 60  # to compile a block's forward and backward, the loss and the update; an estimate
TYPICAL_GB = 24  # a card that is known only by its size is timed as a typical one
USUAL_EPOCHS = 3  # what --epochs auto is expected to take
NEEDS = "it needs gcc, g++ and Python's headers (python3-dev), and an RTX 20xx or a later card"


def seconds_saved(technique: Plain, needs: ModelProfile, rows: Rows | None, cards: int) -> float:
    """What compiling would gain over the whole run, or 0 if this run cannot be compiled.

    The speeds are those of a typical card and are not measured, so that a resumed run decides as it did before.
    """
    cfg = technique.cfg
    # Opacus cannot follow a compiled block. Without recomputation, a run that fits might no longer fit when compiled.
    if cfg.eval_only or technique.secret_data or not needs.can_recompute:
        return 0.0
    try:
        compiled = technique_for(replace(cfg, compile=True))
    except UserError:  # Config knows what combines
        return 0.0
    steps, length = cfg.max_steps or float("inf"), float(rows.lengths.mean()) if rows else needs.length
    if rows and cfg.finds_its_length:
        steps = min(steps, USUAL_EPOCHS * steps_per_epoch(rows, cfg.batch_size))
    speeds, share = pace.speeds_of(TYPICAL_GB), cfg.batch_size / cards
    plain, fast = (estimate.seconds_alone(each, needs, speeds, share, length) for each in (technique, compiled))
    return steps * (plain - fast)


def pays(technique: Plain, needs: ModelProfile, rows: Rows | None, cards: int) -> bool:
    return not technique.cfg.no_compile and seconds_saved(technique, needs, rows, cards) > START_UP_SECONDS


def choose(technique: Plain, needs: ModelProfile, rows: Rows, ranks: Ranks) -> bool:
    """Whether this rank compiles. All ranks call it."""
    cfg, on_card = technique.cfg, ranks.device.type == "cuda"
    # If the compiler fails in the middle of a step, the ranks start again without it. A notebook cannot do that.
    wanted = cfg.compile or (on_card and ranks.peers.may_restart and pays(technique, needs, rows, ranks.size))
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

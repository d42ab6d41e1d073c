"""The defaults of a run's length, its learning rates and its evaluations."""

import math

from data import steps_per_epoch
from planning.sizing import Flags
from running import length
from technique import Plain
from tokenizing.rows import Rows

DEMO_STEPS, DEMO_LR = 12, 1e-4
TOO_SHORT = 40  # an epoch of fewer steps teaches little


def choose(technique: Plain, flags: Flags, train: Rows, val: Rows, epoch: int, lr: float, is_old: bool) -> None:
    """Add them to `flags`. `epoch` is in steps, `lr` is the usual rate, and `is_old` means an earlier release's run."""
    asked = technique.cfg
    has_length = flags.get("epochs") or flags.get("max_steps") or asked.early_stop
    # Each step of a private run spends its budget, and a client's data must not decide for the others.
    is_free = asked.data and not (is_old or asked.eval_only or technique.hides_data)
    if is_free and not has_length and epoch < TOO_SHORT:
        batch_size = flags.get("batch_size", asked.batch_size)
        passes = math.ceil(length.steps_to_learn(train, batch_size) / steps_per_epoch(train, batch_size))
        flags["epochs"] = "auto" if len(val) else passes

    if (epochs := flags.get("epochs")) == "auto":  # the run ends by itself, and chooses its own evaluations
        steps = flags.get("max_steps") or max(length.MOST_EPOCHS * epoch, length.MOST_STEPS)
        warmup, eval_every = min(100, max(5, epoch // 10), steps // 10), steps
    else:
        by_epochs = math.ceil(round((epochs or 1) * epoch, 6))
        steps = flags.get("max_steps") or max(1, by_epochs if asked.data or epochs else DEMO_STEPS)
        for_a_curve = 50 if is_old else min(50, math.ceil(steps / min(5, max(1, steps // 4))))
        warmup = min(100, steps // 10)
        eval_every = max(for_a_curve, steps // 10) if asked.data else math.ceil(steps / 2)
        flags["epochs"] = None
    flags["max_steps"] = steps
    flags.setdefault("min_lr", flags.setdefault("lr", max(lr, 0 if asked.data else DEMO_LR)) / 10)
    flags.setdefault("warmup_steps", warmup)
    flags.setdefault("eval_every", eval_every)

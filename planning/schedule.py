"""The defaults of a run's length, its learning rates and its evaluations."""

import math

from config import Config
from data import steps_per_epoch
from planning.sizing import Flags
from running import length
from technique import Plain
from tokenizing.rows import Rows

DEMO_STEPS, DEMO_LR = 12, 1e-4
TOO_SHORT = 40  # an epoch of fewer steps teaches little


def repeat_small_data(technique: Plain, flags: Flags, train: Rows, val: Rows) -> None:
    """Give a run more than the usual one epoch if that would be short, and no flag has set its length."""
    asked = technique.cfg
    has_length = asked.epochs or asked.max_steps or asked.early_stop or asked.size
    # Each step of a private run spends its budget, and a client's data must not decide for the others.
    if has_length or technique.hides_data or not asked.data:
        return
    if (epoch := steps_per_epoch(train, asked.batch_size)) < TOO_SHORT:
        flags["epochs"] = "auto" if len(val) else math.ceil(length.steps_to_learn(train, asked.batch_size) / epoch)


def choose(asked: Config, flags: Flags, epoch: int, lr: float, is_old: bool) -> None:
    """Add the defaults to `flags`. `epoch` is in steps, and `is_old` means that an earlier release began the run."""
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
    flags.setdefault("lr", lr if asked.data else max(lr, DEMO_LR))
    flags.setdefault("min_lr", flags["lr"] / 10)
    flags.setdefault("warmup_steps", warmup)
    flags.setdefault("eval_every", eval_every)

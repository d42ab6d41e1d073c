"""train_ddp.py on ranks that run out of memory: short_of_memory.py [flags].

Each file named `oom-PART-RANK-STEP` in the current folder is one failure, and is removed as it happens, unless it has
any content. The parts are loading, forward, backward, optimizer and evaluation.
"""

import os
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

sys.path.insert(0, str(Path(__file__).parent.parent))

import train_ddp
from modeling import speedups
from modeling.parts import blocks
from system import hardware

step = 0


def fail_in(part):
    if (file := Path(f"oom-{part}-{os.environ.get('RANK', 0)}-{step}")).exists():
        if not file.read_text():
            file.unlink()
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")


def seed_dropout(seed, number, *rest, real=hardware.seed_dropout):
    global step
    step = number
    real(seed, number, *rest)


def after_a_layer(layer, inputs, output):
    fail_in("forward" if layer.training else "evaluation")
    if output.requires_grad:
        output.register_hook(lambda gradient: fail_in("backward"))


def equip(model, *rest, real=speedups.equip):
    fail_in("loading")
    for block in blocks(model.lm):
        block.mlp.register_forward_hook(after_a_layer)
    return real(model, *rest)


hardware.seed_dropout, speedups.equip = seed_dropout, equip
register_optimizer_step_post_hook(lambda *_: fail_in("optimizer"))  # with the weights already changed
train_ddp.main()

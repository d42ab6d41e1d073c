"""Compile the blocks with torch.compile, in few graphs, and without its silent fallback to eager mode.

The blocks share one compilation, and DDP can send gradients between them. Text has one width, so its graphs
are static: one for each number of rows. Conversations vary, and share one dynamic graph.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from errors import compiler_reason
from modeling import fused_lora, hybrids, parts

EMPTY_WIDTH = 2  # of the micro-batch that warms DDP up, and that a rank with no rows joins with


def compile_blocks(lm: nn.Module, seq_len: int) -> None:
    compiled = Compiled(seq_len)
    for mixer in hybrids.mixers(lm):
        # Its loop over chunks would be unrolled, into another graph for each length. Its kernels are fused already.
        fused_lora.use_in(mixer)
        mixer.forward = torch.compiler.disable(mixer.forward)
    for block in parts.blocks(lm):
        compiled.take_over(block)


class Compiled:
    def __init__(self, seq_len: int) -> None:
        self.seq_len, self.varies = seq_len, False
        torch._dynamo.config.recompile_limit = 256  # past the default of 8, it would run eagerly in silence
        torch._dynamo.config.optimize_ddp = False  # or it cuts each block up again, at the size of a bucket
        self.static = torch.compile(call, dynamic=False)
        self.dynamic = torch.compile(call)

    def take_over(self, block: nn.Module) -> None:
        # A user's own forward may be set on the block itself.
        block.forward = partial(self.forward, block, vars(block).get("forward"))
        # transformers would checkpoint inside the graph, and the compiler then gives up on the whole block.
        if getattr(block, "gradient_checkpointing", False):
            vars(block)["gradient_checkpointing"] = False
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def forward(self, block: nn.Module, own: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run a block eagerly or compiled. Only the inputs decide, so that a recomputed forward goes the same way."""
        width = hidden_states.shape[1]
        if not block.training or width <= EMPTY_WIDTH:  # that is too little work to be worth a graph
            return call(block, own, hidden_states, *args, **kwargs)
        if not hidden_states.requires_grad:  # LoRA's first block would need a graph of its own
            hidden_states = hidden_states.detach().requires_grad_()
        tensors = [x for x in tree_leaves((hidden_states, args, kwargs)) if isinstance(x, Tensor)]
        packed = any(x.ndim == 4 and x.numel() and not x.is_floating_point() and x.shape[2] == 1 for x in tensors)
        uneven = packed or width != self.seq_len  # packed: see attention.layout
        self.varies |= uneven and len(hidden_states) > 1  # one odd row, as of --keep, leaves text its static graphs
        if not (uneven or self.varies):
            return self.static(block, own, hidden_states, *args, **kwargs)
        for x in tensors:
            features = 2 if x.ndim == 3 else None  # the one dimension that is the model's, not the batch's
            torch._dynamo.maybe_mark_dynamic(x, [dim for dim in range(x.ndim) if x.shape[dim] > 1 and dim != features])
        return self.dynamic(block, own, hidden_states, *args, **kwargs)


def call(block: nn.Module, own: Any, *args: Any, **kwargs: Any) -> Any:
    return own(*args, **kwargs) if own else type(block).forward(block, *args, **kwargs)


def failure(device: torch.device) -> str:
    """Try torch.compile on this device before the weights are loaded. Return why it fails, or "" if it works."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device)).sum().item()
    except Exception as error:  # Triton, gcc and the compiler each have exceptions of their own
        return compiler_reason(error)
    return ""

"""Activations that cost less to compute again than to keep: the outputs of GELU, SiLU and LayerNorm.

Backward needs the input of each of these, and the matrix product after it needs its output, so
autograd keeps both. Keeping only the input saves 3/8 of GPT-2's fp32 activations, for one more pass
over them and no more matrix products.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from config import ModelSpec
from errors import first_line
from modeling import four_bits, parts
from modeling.derived import Derived
from system import console


def pays(spec: ModelSpec, derived: Derived) -> bool:
    """Tell whether to recompute these activations. Activation checkpointing already drops them."""
    return not spec.activation_checkpointing and derived.recomputes and works()


@cache
@torch.enable_grad()
def works() -> bool:
    """Check once that this torch gives the right gradients, since the recipes read autograd's private attributes."""
    x = torch.linspace(-2, 3, 24).view(2, 3, 4).requires_grad_()
    weight = torch.linspace(1, -1, 16).view(4, 4).requires_grad_()

    def loss() -> Tensor:
        outputs = F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.layer_norm(x, [4], weight[0], weight[3])
        return torch.stack([F.linear(output, weight) for output in outputs]).square().sum()

    try:
        with cheap_activations():
            lean = loss()
        torch.testing.assert_close(*(torch.autograd.grad(each, (x, weight)) for each in (lean, loss())))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        console.warn(f"this torch cannot recompute activations ({first_line(error)}), so it needs more memory")
        return False
    return True


def layer_norm(node: Any) -> Tensor:
    mean, inverse_deviation = node._saved_result1, node._saved_result2
    out: Tensor = (node._saved_input - mean).mul_(inverse_deviation)
    if node._saved_weight is not None:
        out *= node._saved_weight
    return out if node._saved_bias is None else out.add_(node._saved_bias)


# By the name of the autograd node that made the tensor. A node shows what it keeps as _saved_*.
RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "GeluBackward0": lambda node: F.gelu(node._saved_self, approximate=node._saved_approximate),
    "SiluBackward0": lambda node: F.silu(node._saved_self),
    "NativeLayerNormBackward0": layer_norm,
}


def maker(tensor: Tensor) -> Any:
    """Find the autograd node from whose saved input this tensor can be computed again, if there is one."""
    node: Any = tensor.grad_fn
    # A linear layer flattens its input. Look no further back, or we might reach weights that FSDP has let go of.
    if type(node).__name__ == "ViewBackward0":
        node = node.next_functions[0][0]
    return node if type(node).__name__ in RECIPES else None


def make_again(node: Any, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return RECIPES[type(node).__name__](node).reshape(shape).to(dtype)


def unchanged(tensor: Tensor, version: int) -> Tensor:
    """Raise if a saved tensor has been changed in place. Autograd skips its own check for that under hooks."""
    if tensor._version != version:
        raise RuntimeError(f"backward needs a {list(tensor.shape)} tensor that an in-place operation has modified")
    return tensor


def keep(tensor: Tensor) -> Callable[[], Tensor]:
    if node := maker(tensor):
        return partial(make_again, node, tensor.shape, tensor.dtype)
    return partial(unchanged, tensor.detach(), tensor._version)  # detached, or a node would own its own output


def cheap_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """Make the context in which a forward pass keeps no output of GELU, SiLU or LayerNorm: backward recomputes it."""
    return torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept())


def whole_blocks(lm: Any, numbers: range) -> None:
    """Turn on activation checkpointing for these blocks. Of such a block, only the input is kept."""
    # transformers has renamed it.
    enable = getattr(lm, "activation_checkpointing_enable", None) or lm.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    for number, block in enumerate(parts.blocks(lm)):
        if number in numbers:
            four_bits.recompute_experts_only_with(block)
        else:
            vars(block)["gradient_checkpointing"] = False

"""Cross-entropy through the model's head, without ever holding all the logits.

For GPT-2 the logits of 2,048 tokens are 2,048 x 50,257 x 4 bytes = 412 MB, and autograd keeps about
three such tensors. Here a chunk of rows at a time goes through the head, and since the gradient of
cross-entropy is just softmax - one_hot, each chunk goes back through the head at once, and the next
takes its place.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def chunk_rows(device: torch.device, vocab: int) -> int:
    """Enough rows to keep the matrix products efficient, and no more."""
    return max(256, (2**23 if device.type == "cpu" else 2**27) // vocab // 256 * 256)


def product(x: Tensor, head: Tensor, logits: Tensor) -> Tensor:
    """x @ head.T, into `logits`. A CPU is a third faster over slices of the vocabulary, which stay in its cache."""
    width = 256 if x.is_cpu else len(head)
    for words, out in zip(head.split(width), logits.split(width, 1), strict=True):
        torch.mm(x, words.T, out=out)
    return logits


class ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        upstream: Tensor | None,
        multiplier: float,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        vocab = len(weight)
        wanted = ctx.needs_input_grad[:3] if upstream is not None else (False, False, False)
        grad_hidden = torch.empty_like(hidden) if wanted[0] else None
        grad_weight = torch.zeros_like(weight) if wanted[1] else None
        grad_bias = torch.zeros_like(bias) if wanted[2] and bias is not None else None
        head = weight.to(dtype)
        if dtype != torch.float32 and vocab % 8:  # tensor cores want aligned rows, and 50,257 is odd
            head = F.pad(head, (0, 0, 0, -vocab % 64))
        total = hidden.new_zeros((), dtype=torch.float32)

        rows = chunk_rows(hidden.device, vocab)
        room = head.new_empty(min(rows, len(hidden)), len(head))
        for start in range(0, len(hidden), rows):
            x, y = hidden[start : start + rows].to(dtype), targets[start : start + rows, None]
            logits = product(x, head, room[: len(x)])
            if bias is not None:
                logits[:, :vocab] += bias
            if multiplier != 1:
                logits *= multiplier
            if cap:
                logits.div_(cap).tanh_()
                slope = 1 - logits.square() if any(wanted) else None
                logits *= cap
            logits[:, vocab:] = -torch.inf
            in_place = logits if dtype == torch.float32 and logits.is_cpu else None
            log_probs = torch.log_softmax(logits, 1, torch.float32, out=in_place)
            total -= log_probs.gather(1, y).sum()
            if upstream is None or not any(wanted):
                del log_probs  # or it would live on beside the next chunk's
                continue

            error = log_probs.exp_().scatter_add_(1, y, torch.full_like(y, -1, dtype=torch.float32))
            if cap and slope is not None:
                error *= slope
            grad = torch.mul(error, upstream * multiplier, out=logits)  # back to `dtype`, in the logits' memory
            del error, log_probs
            if grad_hidden is not None:
                grad_hidden[start : start + rows] = grad @ head
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(grad[:, :vocab].T, x)
            elif grad_weight is not None:
                grad_weight += (grad.T @ x)[:vocab]
            if grad_bias is not None:
                grad_bias += grad[:, :vocab].sum(0, dtype=torch.float32)

        ctx.upstream, ctx.grads = upstream, (grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # with no other owner, autograd adds to them in place
        correction = upstream / ctx.upstream  # 1 when the forecast was right
        return *(None if grad is None else grad.mul_(correction) for grad in grads), None, None, None, None, None


def chunked_cross_entropy(
    hidden: Tensor,
    head: torch.nn.Linear,
    targets: Tensor,
    upstream: Tensor | None = None,
    multiplier: float = 1.0,
    cap: float | None = None,
) -> Tensor:
    """The sum of cross_entropy(soft_cap(head(hidden) * multiplier), targets), in fp32.

    `upstream` forecasts the gradient that backward will bring. Any value gives the same result in
    exact arithmetic; the right one lets loss scaling keep fp16 from overflowing and underflowing.
    """
    device = hidden.device.type
    casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if casting else head.weight.dtype
    if not torch.is_grad_enabled():
        upstream = None
    elif upstream is None:
        upstream = hidden.new_ones((), dtype=torch.float32)
    loss: Tensor = ChunkedCrossEntropy.apply(hidden, head.weight, head.bias, targets, upstream, multiplier, cap, dtype)
    return loss

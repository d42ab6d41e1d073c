"""Cross-entropy through the model's head, without ever holding all the logits.

For GPT-2 the logits of 2,048 tokens are 2,048 x 50,257 x 4 bytes = 412 MB, and autograd keeps about
three such tensors. Here a chunk of rows at a time goes through the head, and since the gradient of
cross-entropy is just softmax - one_hot, each chunk goes back through the head at once, and the next
takes its place.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

OwnLoss = Callable[[Tensor, slice], Tensor]  # from a chunk's fp32 logits and its place, each row's loss


def chunk_rows(device: torch.device, vocab: int) -> int:
    """Choose enough rows for a chunk to keep the matrix products efficient, and no more."""
    return max(256, (2**23 if device.type == "cpu" else 2**27) // vocab // 256 * 256)


def fused_rows(device: torch.device, vocab: int) -> int:
    """Choose larger chunks for the fused kernel, which makes no fp32 copies of the logits."""
    return chunk_rows(device, vocab) * (4 if device.type == "cuda" else 1)


def softmax_rows(device: torch.device, vocab: int) -> int:
    """Choose how many rows of a chunk are in fp32 at once. Only a CPU computes the softmax in place."""
    return chunk_rows(device, vocab) if device.type == "cpu" else max(256, 2**25 // vocab)


def tile_rows(device: torch.device) -> int:
    """Choose how many rows the fused kernel takes at once: enough to fill the device."""
    return 512 if device.type == "cuda" else 64


def rows_at_once(device: torch.device, vocab: int, fused: bool = False, most: int = 0) -> int:
    """Choose a chunk's rows. The memory plan gives `most` where a card has no room for the fastest size."""
    fastest = (fused_rows if fused else chunk_rows)(device, vocab)
    return min(fastest, max(most, tile_rows(device)) if fused else most) if most else fastest


def product(x: Tensor, head: Tensor, logits: Tensor) -> Tensor:
    """x @ head.T, into `logits`. A CPU is a third faster over slices of the vocabulary, which stay in its cache."""
    width = 256 if x.is_cpu else len(head)
    for words, out in zip(head.split(width), logits.split(width, 1), strict=True):
        torch.mm(x, words.T, out=out)
    return logits


def score(
    logits: Tensor, targets: Tensor, factor: Tensor | None, vocab: int, multiplier: float, cap: float | None
) -> Tensor:
    """Compute each row's loss. Given a factor, overwrite the logits with their gradient times that factor."""
    if multiplier != 1:
        logits *= multiplier
    if cap:
        logits.div_(cap).tanh_()
        slope = 1 - logits.square() if factor is not None else 1
        logits *= cap
    logits[:, vocab:] = -torch.inf
    in_place = logits if logits.dtype == torch.float32 and logits.is_cpu else None
    log_probs = torch.log_softmax(logits, 1, torch.float32, out=in_place)
    loss = -log_probs.gather(1, targets)[:, 0]
    if factor is not None:
        error = log_probs.exp_().scatter_add_(1, targets, torch.full_like(targets, -1, dtype=torch.float32))
        torch.mul(error.mul_(slope) if cap else error, factor, out=logits)
    return loss


def scaled(logits: Tensor, multiplier: float, cap: float | None) -> Tensor:
    """Scale and cap the logits as the model itself would."""
    logits = logits if multiplier == 1 else logits * multiplier
    return cap * torch.tanh(logits / cap) if cap else logits


def _score_by_autograd(
    logits: Tensor, own_loss: OwnLoss, place: slice, upstream: Tensor | None, vocab: int, *rule: Any
) -> Tensor:
    """Do what `score` does for any loss, with autograd finding the gradient of this one chunk."""
    leaf = logits[:, :vocab].detach().float().requires_grad_(upstream is not None)
    with torch.enable_grad():
        losses = own_loss(scaled(leaf, *rule), place)
    if upstream is not None:
        logits[:, :vocab], logits[:, vocab:] = torch.autograd.grad(losses, leaf, upstream.expand_as(losses))[0], 0
    return losses.detach()


def score_tile(
    logits: Tensor, targets: Tensor, factor: Tensor, vocab: int, multiplier: float, cap: float | None
) -> Tensor:
    """Do what `score` does in a form that compiles to one kernel, which stores nothing in between."""
    z = logits.float() * multiplier
    if cap:
        z = cap * torch.tanh(z / cap)
    word = torch.arange(logits.shape[1], device=logits.device)
    real, right = word < vocab, word == targets
    normaliser = torch.where(real, z, -torch.inf).logsumexp(1, keepdim=True)
    losses = normaliser - torch.where(right, z, 0).sum(1, keepdim=True)
    error = (torch.where(real, torch.exp(z - normaliser), 0) - right.float()) * factor
    logits.copy_(error * (1 - (z / cap).square()) if cap else error)
    return losses


@cache
def compiled_tile() -> Callable[..., Tensor]:
    return torch.compile(score_tile, dynamic=False)


def score_fused(room: Tensor, targets: Tensor, factor: Tensor, *rule: Any) -> Tensor:
    """Score a tile at a time, so that one static graph serves any number of targets. The last tile is padded."""
    tile = tile_rows(room.device)
    padded = F.pad(targets, (0, 0, 0, -len(targets) % tile))
    tiles = zip(room[: len(padded)].split(tile), padded.split(tile), strict=True)
    return torch.cat([compiled_tile()(x.detach(), y, factor, *rule) for x, y in tiles])[: len(targets), 0]


def aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast the head to `dtype`. In 16 bits, pad it too: tensor cores want aligned rows, and 50,257 is odd."""
    vocab = len(weight)
    if dtype == torch.float32 or vocab % 8 == 0:
        return weight.to(dtype)
    head = weight.new_empty(vocab + -vocab % 64, weight.shape[1], dtype=dtype)
    head[:vocab], head[vocab:] = weight, 0
    return head


def through_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    multiplier: float,
    cap: float | None,
    dtype: torch.dtype,
    fused: bool = False,
    most_rows: int = 0,
    own_loss: OwnLoss | None = None,
) -> tuple[list[Tensor], tuple[Tensor | None, ...]]:
    """Compute each chunk's losses, and the `wanted` gradients of `hidden`, `weight` and `bias`.

    `upstream` is one number, or one for each row.
    """
    vocab, head = len(weight), aligned(weight, dtype)
    factor = upstream * multiplier if upstream is not None and any(wanted) else None
    grad_hidden = torch.empty_like(hidden) if wanted[0] else None
    grad_weight = torch.zeros_like(weight) if wanted[1] and not len(hidden) else None  # else the first chunk's
    grad_bias = torch.zeros_like(bias) if wanted[2] and bias is not None else None
    losses = []

    fused = fused and factor is not None  # evaluation is not compiled, and must not take the larger chunks
    rows = rows_at_once(hidden.device, vocab, fused, most_rows)
    tile, at_once = tile_rows(hidden.device) if fused else 1, softmax_rows(hidden.device, vocab)
    room = head.new_empty(math.ceil(min(rows, len(hidden)) / tile) * tile, len(head))
    for start in range(0, len(hidden), rows):
        x, y = hidden[start : start + rows].to(dtype), targets[start : start + rows, None]
        logits = product(x, head, room[: len(x)])
        if bias is not None:
            logits[:, :vocab] += bias
        if own_loss:
            place, forecast = slice(start, start + rows), None if factor is None else upstream
            losses.append(_score_by_autograd(logits, own_loss, place, forecast, vocab, multiplier, cap))
        elif fused and factor is not None:
            losses.append(score_fused(room, y, factor, vocab, multiplier, cap))
        else:
            for first in range(0, len(x), at_once):
                part = slice(first, min(first + at_once, rows))
                own = factor[start:][part, None] if factor is not None and factor.ndim else factor
                losses.append(score(logits[part], y[part], own, vocab, multiplier, cap))

        grad = logits  # the scoring has overwritten them with their gradient
        if grad_hidden is not None:
            grad_hidden[start : start + rows] = grad @ head
        if wanted[1] and grad_weight is None:
            grad_weight = grad.T @ x
            # Autograd adds a tied embedding's gradient to this in place, but never to a view.
            grad_weight = grad_weight if len(head) == vocab else grad_weight[:vocab]
        elif grad_weight is not None and dtype == weight.dtype:
            grad_weight.addmm_(grad[:, :vocab].T, x)
        elif grad_weight is not None:  # a sum of many chunks needs the weight's 32 bits
            grad_weight = grad_weight.to(weight.dtype).add_((grad.T @ x)[:vocab])
        if grad_bias is not None:
            grad_bias += grad[:, :vocab].sum(0, dtype=torch.float32)

    return losses, (grad_hidden, grad_weight, grad_bias)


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
        fused: bool = False,
        most_rows: int = 0,
        own_loss: OwnLoss | None = None,
    ) -> Tensor:
        wanted = ctx.needs_input_grad[:3] if upstream is not None else (False, False, False)
        settings = multiplier, cap, dtype, fused, most_rows, own_loss
        losses, ctx.grads = through_head(hidden, weight, bias, targets, upstream, wanted, *settings)
        ctx.upstream, ctx.weight_dtype = upstream, weight.dtype
        return sum((chunk.sum() for chunk in losses), hidden.new_zeros((), dtype=torch.float32))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias), ctx.grads = ctx.grads, None  # with no other owner, autograd adds to them in place
        correction = upstream / ctx.upstream  # 1 when the forecast was right
        if weight is not None and weight.dtype != ctx.weight_dtype:
            weight = weight * correction.to(ctx.weight_dtype)[None]  # widened and corrected in one pass
        elif weight is not None:
            weight *= correction
        hidden, bias = (None if grad is None else grad.mul_(correction) for grad in (hidden, bias))
        return hidden, weight, bias, *[None] * (len(ctx.needs_input_grad) - 3)


def chunked_cross_entropy(
    hidden: Tensor,
    head: torch.nn.Linear,
    targets: Tensor,
    upstream: Tensor | None = None,
    multiplier: float = 1.0,
    cap: float | None = None,
    fused: bool = False,
    most_rows: int = 0,
) -> Tensor:
    """The sum of cross_entropy(soft_cap(head(hidden) * multiplier), targets), in fp32.

    `upstream` forecasts the gradient that backward will bring. Any value gives the same result in
    exact arithmetic; the right one lets loss scaling keep fp16 from overflowing and underflowing.
    `fused` sends the softmax and its gradient through torch.compile.
    """
    if not torch.is_grad_enabled():
        upstream = None
    elif upstream is None:
        upstream = hidden.new_ones((), dtype=torch.float32)
    settings = multiplier, cap, arithmetic(hidden, head), fused, most_rows
    loss: Tensor = ChunkedCrossEntropy.apply(hidden, head.weight, bias_of(head), targets, upstream, *settings)
    return loss


def chunked_sum(
    hidden: Tensor,
    head: torch.nn.Linear,
    own_loss: OwnLoss,
    upstream: Tensor,
    multiplier: float,
    cap: float | None,
    most_rows: int = 0,
) -> Tensor:
    """Do what chunked_cross_entropy does, with any other loss of the logits in place of the cross-entropy."""
    no_targets, forecast = hidden.new_empty(0), upstream if torch.is_grad_enabled() else None
    settings = multiplier, cap, arithmetic(hidden, head), False, most_rows, own_loss
    loss: Tensor = ChunkedCrossEntropy.apply(hidden, head.weight, bias_of(head), no_targets, forecast, *settings)
    return loss


class LossesByTarget(torch.autograd.Function):
    """Each target's own loss. Its gradient cannot be known during forward, so backward computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *rule: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.rule = rule
        return torch.cat(through_head(hidden, weight, bias, targets, None, (False, False, False), *rule)[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        _, grads = through_head(hidden, weight, bias, targets, upstream, ctx.needs_input_grad[:3], *ctx.rule)
        return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


class _ThroughFrozenHead(torch.autograd.Function):
    """LossesByTarget without the second pass. Each loss has a gradient only in its own row, which backward scales."""

    SCALE = 256.0  # keeps small probabilities from underflowing in fp16

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *rule: Any) -> Tensor:
        scale = hidden.new_full((), _ThroughFrozenHead.SCALE, dtype=torch.float32)
        losses, grads = through_head(hidden, weight, bias, targets, scale, (True, False, False), *rule)
        ctx.save_for_backward(grads[0])
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (slopes,) = ctx.saved_tensors
        return slopes * (upstream[:, None] / _ThroughFrozenHead.SCALE), *[None] * (len(ctx.needs_input_grad) - 1)


def losses_by_target(
    hidden: Tensor, head: torch.nn.Linear, targets: Tensor, multiplier: float, cap: float | None, most_rows: int = 0
) -> Tensor:
    """Do what chunked_cross_entropy does, but return each target's loss and not their sum."""
    rule = multiplier, cap, arithmetic(hidden, head), False, most_rows
    weight, bias = head.weight, bias_of(head)
    frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    function = _ThroughFrozenHead if frozen and hidden.requires_grad and torch.is_grad_enabled() else LossesByTarget
    losses: Tensor = function.apply(hidden, weight, bias, targets, *rule)
    return losses


def arithmetic(hidden: Tensor, head: torch.nn.Linear) -> torch.dtype:
    device = hidden.device.type
    casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casting else head.weight.dtype


def bias_of(head: torch.nn.Linear) -> Tensor | None:
    return getattr(head, "original_module", head).bias  # peft wraps a head that has trainable rows

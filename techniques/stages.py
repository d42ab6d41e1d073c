"""Cut any Hugging Face model into pipeline stages, and prove that the cut computes the same.

Every stage runs the model's own forward, so masks, positions and scaling stay as its authors wrote them.
The blocks of other stages are passed through: the one before the stage hands in the hidden state, and
the one after it takes the hidden state out. Weights that a stage does not use become a single zero.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from errors import UserError, first_line
from modeling import probes
from modeling.parts import blocks, placeholder


@dataclass(frozen=True)
class Cut:
    """Where a model can be cut, and what each stage needs. Rank 0 finds it out, and sends it as JSON."""

    weights: list[list[str]]  # the names that each stage holds; a tied weight is in several
    extras: int | None  # how many more values a block returns with the hidden state, if it returns a tuple
    shape: list[int]  # of one token's hidden state
    dtype: str


class Leave(Exception):
    """Ends a forward at the stage's end, with the hidden state."""


class Stage:
    """Makes the model's forward compute only the blocks in `span`."""

    def __init__(self, lm: Any, span: range, extras: int | None) -> None:
        self.span, self.extras = span, extras
        self.received: Tensor | None = None
        self.others = {number: block for number, block in enumerate(blocks(lm)) if number not in span}
        for number, block in self.others.items():
            block.forward = partial(torch.compiler.disable(self.pass_through), number)
            vars(block)["gradient_checkpointing"] = False

    def pass_through(self, number: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if number == self.span.stop:
            raise Leave(hidden_states)
        hidden = self.received if number == self.span.start - 1 else hidden_states
        return hidden if self.extras is None else (hidden, *[None] * self.extras)

    def run(self, forward: Callable[[], Tensor], received: Tensor | None) -> Tensor:
        """The hidden state for the next stage, or on the last stage what `forward` returns."""
        self.received = received
        try:
            return forward()
        except Leave as leave:
            hidden: Tensor = leave.args[0]
            return hidden
        finally:
            self.received = None

    def undo(self) -> None:
        for block in self.others.values():
            del block.forward


def spans(layers: list[int]) -> list[range]:
    return [range(first, end) for first, end in pairwise([0, *accumulate(layers)])]


@contextmanager
def holding_only(lm: Any, names: list[str]) -> Iterator[None]:
    """Replace all other parameters with placeholders, inside this block."""
    others = {p: p.data for name, p in lm.named_parameters() if name not in names}
    for p in others:
        p.data = placeholder(p, p.device)
    yield
    for p, data in others.items():
        p.data = data


def survey(name: str, lm: Any, layers: list[int]) -> Cut:
    try:
        return cut_and_compare(lm.eval().requires_grad_(), layers)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"{name} cannot be cut into a pipeline: its blocks share more than a hidden state ({first_line(error)}); "
            "use --shard model"
        ) from None


def cut_and_compare(lm: Any, layers: list[int]) -> Cut:
    """Check that the stages give the whole model's output, and the same gradient for every vector parameter."""
    ids, stack, params = probes.some_ids(lm, torch.device("cpu")), blocks(lm), dict(lm.named_parameters())
    vectors = [p for p in params.values() if p.ndim <= 1] or [min(params.values(), key=Tensor.numel)]

    def logits(tokens: Tensor = ids) -> Any:
        return lm(input_ids=tokens, use_cache=False).logits

    returned: list[Any] = []
    with ExitStack() as hooks:
        for block in stack:
            hooks.enter_context(block.register_forward_hook(lambda block, args, output: returned.append(output)))
        whole = logits()
    extras = None if isinstance(returned[0], Tensor) else len(returned[0]) - 1
    hidden = [(output if extras is None else output[0]).detach() for output in returned]
    if len(hidden) != len(stack) or any(h.shape != hidden[0].shape or h.shape[:2] != ids.shape for h in hidden):
        raise ValueError("they do not run once each, on one shape")
    expected, upstream = whole.detach(), torch.linspace(-0.01, 0.01, whole.numel()).view_as(whole).to(whole.dtype)
    wanted = torch.autograd.grad(whole, vectors, upstream, materialize_grads=True)
    found = [torch.zeros_like(p) for p in vectors]
    with torch.no_grad():
        logits(ids.flip(1))  # so that nothing which a block left behind is still right

    weights: list[list[str]] = []
    for span in reversed(spans(layers)):
        stage = Stage(lm, span, extras)
        received = hidden[span.start - 1].clone().requires_grad_()
        used = probes.reached(stage.run(logits, received.clone()))
        used |= {id(p) for number in span for p in stack[number].parameters()}
        weights.insert(0, [name for name, p in params.items() if id(p) in used])
        with holding_only(lm, weights[0]):
            output = stage.run(logits, received.clone())
            upstream, *grads = torch.autograd.grad(output, [received, *vectors], upstream, materialize_grads=True)
        stage.undo()
        if output.shape != expected.shape or probes.differ(expected, output, 1e-6):  # the same kernels
            raise ValueError(f"layers {span.start} to {span.stop - 1} compute something else alone")
        expected, found = received.detach(), [total + grad for total, grad in zip(found, grads, strict=True)]
    whole, staged = (torch.cat([grad.flatten() for grad in grads]) for grads in (wanted, found))
    if probes.differ(whole, staged):
        raise ValueError("the stages' gradients differ")
    held = {name for names in weights for name in names}
    weights[0] += [name for name in params if name not in held]  # text never uses them, but model/ needs them
    return Cut(weights, extras, list(hidden[0].shape[2:]), str(hidden[0].dtype).removeprefix("torch."))

"""--outer-optimizer muon: the outer Nesterov step, but with each matrix's step spread evenly over its directions.

An average of clients with different subjects is large in the few directions on which they agree, and small in the many
that only one of them has learnt. As in Muon, the step's singular values are made equal. Its length stays that of the
plain step, so it follows the inner learning rate and needs no rate of its own.
"""

from typing import Any

import torch
from torch import Tensor

FLOOR = 1e-3  # of the mean squared singular value: below it is rounding, which differs between PCs and must not grow


class OuterMuon(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for p in (p for p in group["params"] if p.grad is not None):
            velocity = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
            step = p.grad + group["momentum"] * velocity.mul_(group["momentum"]).add_(p.grad)
            p.sub_(evened(step) if p.ndim == 2 and step.any() else step, alpha=group["lr"])


def evened(step: Tensor) -> Tensor:
    """Orthogonalize the step. That is done in fp64, and not in bf16 as torch does, so that all PCs get the same."""
    if len(step) < step.shape[1]:
        return evened(step.T).T
    exact = step.double()
    squares, directions = torch.linalg.eigh(exact.T @ exact)
    even = exact @ (directions * (squares + FLOOR * squares.mean()).rsqrt() @ directions.T)
    return (even * (exact.norm() / even.norm())).float()

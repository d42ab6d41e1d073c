"""Products through oneDNN are the products, in any layout, and what it cannot take still goes to torch."""

from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch

from system import cpu_products


def errors_and_calls(ranks):
    """In a rank, since the kernels stay replaced in the process. numpy is the reference."""
    cpu_products.use_onednn()
    torch.manual_seed(0)
    layouts = [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, : x.shape[1]]]
    errors = []
    with mock.patch.object(cpu_products, "_product", wraps=cpu_products._product) as onednn:
        for first, second, rows, dtype in product(layouts, layouts, (3, 2500), (torch.float32, torch.float64)):
            a, b = first(torch.randn(rows, 70, dtype=dtype)), second(torch.randn(70, 65, dtype=dtype))
            bias, total, exact = torch.randn_like(b[0]), torch.randn(rows, 65, dtype=dtype), a.numpy() @ b.numpy()
            wide = torch.zeros(rows, 130, dtype=dtype)
            torch.mm(a, b, out=wide[:, 65:])
            pairs = [
                (a @ b, exact),
                (wide, np.hstack([0 * exact, exact])),
                (torch.addmm(bias, a, b), exact + bias.numpy()),
                (torch.addmm(total, a, b), exact + total.numpy()),
                (torch.addmm(bias, a, b, beta=0, alpha=3), 3 * exact),
                (total.clone().addmm_(a, b, alpha=2), total.numpy() + 2 * exact),
                (total.clone().addmm_(a, b, beta=0.5), 0.5 * total.numpy() + exact),
                (torch.autograd.grad((a.requires_grad_() @ b), a, total)[0], total.numpy() @ b.numpy().T),
            ]
            errors += [float(np.abs(ours.numpy() - theirs).max()) for ours, theirs in pairs]
    with pytest.raises(RuntimeError):
        torch.ones(2500, 70) @ torch.ones(71, 65)
    return max(errors), onednn.call_count


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_every_kernel_gives_the_product(pool):
    ((error, calls),) = pool(1).call(errors_and_calls)
    assert error < 1e-4 and calls >= 6 * 7

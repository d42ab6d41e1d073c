"""torch's engines may pickle what they tell other ranks, and a pickle can run any code. Let through only plain data."""

import pickle
from typing import Any

import torch
from torch.distributed import distributed_c10d

from errors import UserError


class PlainData(pickle.Unpickler):
    """Python's own containers and numbers need no class. Beyond them, a pipeline describes its tensors."""

    def find_class(self, module: str, name: str) -> Any:
        is_a_shape_or_type = module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype))
        describes_tensors = name in ("_TensorMeta", "_StageForwardMeta", "_StageBackwardMeta")
        if is_a_shape_or_type or (module == "torch.distributed.pipelining._utils" and describes_tensors):
            return super().find_class(module, name)
        raise UserError(f"another PC has sent a pickle of {module}.{name}, which could run code here; send plain data")


def restrict() -> None:
    """Apply that to all of torch's collectives that pickle."""
    if "_unpickler" not in vars(distributed_c10d):
        raise UserError(f"torch {torch.__version__} could run code that another PC sends; install requirements.txt")
    vars(distributed_c10d)["_unpickler"] = PlainData

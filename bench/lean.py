"""--lean against AdamW: the validation loss from scratch and in fine-tuning, and the bytes that a parameter takes.

Most CPUs multiply bf16 very slowly. Here they do it in fp32 and round the result, as a card's tensor cores do.
"""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import RECIPE, ROOT, read_json, table, words
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

sys.path.insert(0, str(ROOT))

import checkpoint  # noqa: E402
import config  # noqa: E402
import train_ddp  # noqa: E402
from control import Peers  # noqa: E402

TUNING = "--model HuggingFaceTB/SmolLM2-135M --seq-len 128 --batch-size 4 --max-steps 20 --val-fraction 0.01"
SLOW = {"mm", "addmm", "addmm_", "bmm"} | {f"_scaled_dot_product_flash_attention_for_cpu{s}" for s in ("", "_backward")}


class WideProducts(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = function.overloadpacket.__name__, dict(kwargs or {})
        if name not in SLOW or args[0].dtype != torch.bfloat16:
            return function(*args, **options)
        out = options.pop("out", args[0] if name.endswith("_") else None)
        wide, options = tree_map_only(torch.Tensor, torch.Tensor.float, (args, options))
        result = function.overloadpacket(*wide, **options)
        if name.endswith("for_cpu"):
            return result[0].bfloat16(), result[1]  # the softmax's normaliser stays wide
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result) if out is None else out.copy_(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--jobs", nargs="+", default=["recipe", "tuning"])
    args, rows, held = parser.parse_args(), [], []
    ranks = train_ddp.connect(config.Config(), Peers(0, 0, 1, 300))

    def state(model: Any, optimizer: Any) -> Any:
        tensors = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values())]
        held.append(sum(t.untyped_storage().nbytes() for t in tensors) / sum(p.numel() for p in model.parameters()))
        return checkpoint.state(model, optimizer)

    nearest = mock.patch("optimizers.lean.stochastic_round", lambda exact, noise: exact.bfloat16())
    for job in args.jobs:
        ways = {"AdamW": "", "--lean": "--lean"} | ({"bf16, rounded to nearest": "--lean"} if job == "tuning" else {})
        losses = []
        for name, flags in ways.items():
            wide = WideProducts() if flags and ranks.device.type == "cpu" else nullcontext()
            with tempfile.TemporaryDirectory() as out, wide, nearest if "nearest" in name else nullcontext():
                shared = words(
                    "--data", args.data, RECIPE if job == "recipe" else TUNING, "--eval-every 2000 --out", Path(out)
                )
                train_ddp.train(config.parse(shared + words(flags)), ranks, replace(train_ddp.PLAIN_DDP, state=state))
                losses.append(read_json(Path(out, "summary.json"))["val_loss"])
            rows.append([job, name, f"{held[-1]:.2f}", f"{losses[-1]:.4f}", f"{losses[-1] / losses[0] - 1:+.2%}"])
    table(["job", "optimizer", "bytes a parameter", "validation loss", "against AdamW"], rows)
    ranks.peers.close()


if __name__ == "__main__":
    main()

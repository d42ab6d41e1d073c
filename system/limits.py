"""The largest numbers that the flags take. They are far above real use, and docs/flags.md lists them.

Beyond them the start-up itself would take hours or overflow, before any plan could say that it does not fit.
"""

from typing import Any

from errors import UserError

MOST = {
    **{"layers": 512, "heads": 1024, "width": 65_536, "mlp_width": 2**20, "size": 10**11, "lora": 8192},
    **{"seq_len": 2**20, "batch_size": 2**20, "epochs": 10**9},
    **{"memory_gb": 10**6, "cards": 10**6, "bucket_mb": 10**6, "noise_multiplier": 10**6},
    **{"nproc_per_node": 128, "nnodes": 1024},
}
ANY_FLOAT = 1e30  # the arithmetic is fp32 at best, which ends at 3e38


def check(flags: dict[str, Any]) -> None:
    for name, given in flags.items():
        for value in given if isinstance(given, tuple) else [given]:
            most = MOST.get(name, ANY_FLOAT)
            if isinstance(value, int | float) and value > most:
                flag, limit = "--" + name.replace("_", "-"), f"{most:,}" if name in MOST else f"{most:g}"
                raise UserError(f"{flag} {value} is above the limit of {limit}; lower it")

"""The memory plan against the measured peak, with micro-batches that --memory-gb had to size."""

import argparse
import tempfile
from pathlib import Path

from common import table, train

# Real vocabularies and widths; few layers, so that a CPU gets through it.
MODELS = {
    "GPT-2": "--model gpt2 --layers 3",
    "Llama": "--model HuggingFaceTB/SmolLM2-135M-Instruct --layers 6",
    "GPT-NeoX": "--model EleutherAI/pythia-70m --layers 4",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-gb", type=float, default=2.0)
    parser.add_argument("--flags", default="", help="more flags for hometrain")
    args, rows = parser.parse_args(), []
    for name, model in MODELS.items():
        for length in (128, 512):
            with tempfile.TemporaryDirectory() as out:
                shape = f"--seq-len {length} --batch-size {2048 // length} --memory-gb {args.memory_gb}"
                flags = "--from-scratch --max-steps 3 --val-fraction 0.002 --shares equal"
                summary = train(2, Path(out), model, shape, flags, args.flags)
            planned, peak = max(summary["planned_memory_mb"]), max(summary["peak_memory_mb"])
            size = summary["micro_batch_size"][0]
            rows.append([name, length, size, f"{planned:.0f}", f"{peak:.0f}", f"{planned / peak - 1:+.0%}"])
    print(f"budget {args.memory_gb * 1024:.0f} MiB a rank")
    table(["family", "--seq-len", "rows chosen", "planned MiB", "peak MiB", "error"], rows)


if __name__ == "__main__":
    main()

"""A model of 7B at full depth, from its files through QLoRA steps, a kill, a resume and a merge, under a memory cap.

The weights are random, in the shape of Mistral 7B. It needs 30 GB of disk, Linux, and most of an hour on a CPU.
"""

import argparse
import json
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from common import ENV, ROOT, TRAIN, metrics, table, words
from safetensors import safe_open
from safetensors.torch import load_file, save_file

sys.path.insert(0, str(ROOT))

import corpus  # noqa: E402
from reading.sources import DEMO  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

FLAGS = "--lora 8 --quantize 4bit --batch-size 1 --max-steps 3 --save-every 1 --val-fraction 0 --samples 0 --device cpu"
CHECKED = "model.layers.{}.mlp.down_proj"


def write_model(folder: Path, layers: int) -> int:
    """A file for each block. Returns the number of parameters."""
    config = transformers.MistralConfig(num_hidden_layers=layers, sliding_window=None, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    files = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors" for name in shapes}
    torch.manual_seed(0)
    numbers = (0.02 * torch.randn(2 * max(p.numel() for p in shapes.values()))).bfloat16()

    def drawn(blank: torch.Tensor) -> torch.Tensor:
        """Each matrix is a stretch of the same numbers, since drawing 7 billion would take minutes."""
        stretch = numbers[int(torch.randint(len(numbers) // 2, ())) :][: blank.numel()]
        return stretch.view(blank.shape).clone() if blank.ndim > 1 else torch.ones_like(stretch)

    for file in set(files.values()):
        save_file({name: drawn(p) for name, p in shapes.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    from_json(train_tokenizer("bpe:257", [corpus.Corpus([corpus.Source(DEMO, "demo")])])).save_pretrained(folder)
    return sum(p.numel() for p in shapes.values())


def watched(command: list[str], cap: int, kill_at: Path | None) -> list[str]:
    """The command's minutes and its peak, without the pages of mapped files, which the kernel can drop."""
    began, peak = time.monotonic(), 0
    process = subprocess.Popen(
        command, env=ENV, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    )
    while process.poll() is None:
        with suppress(OSError, IndexError):
            peak = max(peak, int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]))
        if kill_at and kill_at.exists():
            process.kill()
        time.sleep(0.1)
    if process.returncode != (-signal.SIGKILL if kill_at else 0):
        sys.exit(f"failed with status {process.returncode}")
    return [f"{(time.monotonic() - began) / 60:.0f}", f"{peak / 2**20:.1f}"]


def weight(folder: Path, name: str) -> torch.Tensor:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            if name in set(file.keys()):
                return torch.as_tensor(file.get_tensor(name)).float()
    sys.exit(f"{folder} has no {name}")


def check_merge(base: Path, out: Path, layer: str) -> None:
    adapter = load_file(out / "adapter" / "adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{layer}.lora_{side}.weight"].float() for side in "AB")
    before, after = (weight(folder, f"{layer}.weight") for folder in (base, out / "model"))
    torch.testing.assert_close(after, (before + 2 * up @ down).bfloat16().float(), rtol=2**-7, atol=1e-6)
    if torch.equal(before, after):
        sys.exit("the merge has changed nothing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=32)
    parser.add_argument("--cap-gb", type=float, default=10.0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        base, out, text = (Path(work, name) for name in ("base", "out", "text.txt"))
        print(f"{write_model(base, args.layers) / 1e9:.2f}B parameters", flush=True)
        text.write_text("The cat sat on the mat. " * 100)
        flags = words("--model", base, "--data", text, FLAGS, "--seq-len", args.seq_len, "--out", out)
        command, cap = [sys.executable, str(TRAIN), *flags, "--memory-gb", str(args.cap_gb)], int(args.cap_gb * 2**30)
        rows = [["load, a step, SIGKILL", *watched(command, cap, out / "checkpoints" / "step-1")]]
        rows.append(["load, resume, two steps, merge", *watched(command, cap, None)])
        for layer in (0, args.layers - 1):
            check_merge(base, out, CHECKED.format(layer))
        print("losses", *(f"{row['loss']:.3f}" for row in metrics(out)))
    table(["command", "minutes", "peak GiB"], rows)


if __name__ == "__main__":
    main()

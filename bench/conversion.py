"""to_gguf.py on one model: each type's time and peak memory, and whether llama.cpp splits texts as training did."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common import ENV, ROOT, children, machine, table
from tokenizers import Tokenizer


def private_mib(pid: int) -> float:
    """RssAnon, with its children's: the kernel can drop the pages that are mapped from a file."""
    with suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
        return own + sum(map(private_mib, children(pid)))
    return 0


def measure(*flags: object) -> list[str]:
    command, start, peak = [sys.executable, str(ROOT / "to_gguf.py"), *map(str, flags)], time.monotonic(), 0.0
    process = subprocess.Popen(command, env=ENV, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, private_mib(process.pid))
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    return [f"{time.monotonic() - start:.0f}", f"{peak:.0f}"]


def compare(model: Path, file: Path, text: Path) -> list[object]:
    ours = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text.read_bytes().decode()).ids
    command = ["llama-tokenize", "-m", str(file), "-f", str(text), "--ids", "--no-escape", "--log-disable"]
    theirs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    different = sum(a != b for a, b in zip(ours, theirs, strict=False)) + abs(len(ours) - len(theirs))
    return [text.name, f"{len(ours):,}", f"{different:,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's folder")
    parser.add_argument("texts", type=Path, nargs="*", help="UTF-8 files")
    args, rows = parser.parse_args(), []
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").symlink_to(args.model.resolve())
        measure(folder, "--type", "f16", "--skip-check")  # warms the disk cache
        for kind in ("f16", "q8_0", "q4_k_m"):
            figures = measure(folder, "--type", kind, "--skip-check")
            (file,) = Path(folder).glob(f"gguf/*-{kind}.gguf")
            rows.append([kind, *figures, f"{file.stat().st_size / 2**20:.0f}"])
        table(["type", "seconds", "peak RssAnon, MiB", "file, MiB"], rows)
        table(["text", "tokens", "ids that differ"], [compare(args.model, file, text) for text in args.texts])


if __name__ == "__main__":
    main()

"""Time and peak memory of reading and tokenizing one file with no blank lines, at two sizes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ENV, TRAIN, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a UTF-8 text, which is repeated")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    args, rows = parser.parse_args(), []
    text = b"".join(line for line in args.data.read_bytes().splitlines(keepends=True) if line.strip())
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/text.txt", "wb") as file:
                file.writelines(text for _ in range(round(megabytes * 1e6 / len(text))))
            command = [sys.executable, str(TRAIN), "--data", file.name, "--dry-run", "--device", "cpu"]
            start = time.monotonic()
            process = subprocess.Popen(command, env=ENV | {"HOMETRAIN_CACHE": folder}, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"failed: {' '.join(command)}")
            rows.append([f"{megabytes} MB", f"{time.monotonic() - start:.0f}", f"{usage.ru_maxrss / 1024:.0f}"])
    table(["corpus", "seconds", "peak MiB"], rows)


if __name__ == "__main__":
    main()

"""A rank's anonymous host memory from start to export, against its own share plus three of the largest tensor.

Random Llamas in bf16 files, on two CPU ranks, where a rank's share of the model is host memory too. The runtime is
the peak of the same command on a toy model. The kernel's count is read every 10 ms.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from common import ENV, ROOT, TRAIN, children, table, torchrun, words

sys.path.insert(0, str(ROOT))

import corpus  # noqa: E402
from modeling.four_bits import BYTES  # noqa: E402
from reading.sources import DEMO  # noqa: E402
from tokenizing.tokenizer import from_json, train_tokenizer  # noqa: E402

SIZES = {"toy": (2, 64, 64, 300), "0.11B": (12, 768, 2048, 24000), "1.1B": (22, 2048, 5632, 32000)}
QLORA = "--lora 8 --quantize 4bit"
WAYS = [f"{QLORA} --pipeline 2", f"{QLORA} --shard model", "--lora 8 --pipeline 2", "--lean --pipeline 2"]
SHORT = "--seq-len 4 --batch-size 2 --max-steps 2 --val-fraction 0 --activation-checkpointing --shares equal"


def write_model(folder: Path, layers: int, width: int, inner: int, vocabulary: int) -> tuple[int, int]:
    """Returns the weights in its blocks, and those in one table."""
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    config = transformers.AutoConfig.for_model("llama", **shape, num_attention_heads=8, num_key_value_heads=1)
    lm = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lm.save_pretrained(folder)
    from_json(train_tokenizer("bpe:257", [corpus.Corpus([corpus.Source(DEMO, "demo")])])).save_pretrained(folder)
    return lm.num_parameters() - 2 * width * vocabulary, width * vocabulary


def peak_anonymous(command: list[str]) -> int:
    """Of the rank that takes the most."""
    process, most = subprocess.Popen(command, env=ENV, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(OSError, IndexError):
            for worker in children(process.pid):
                most = max(most, int(Path(f"/proc/{worker}/status").read_text().split("RssAnon:")[1].split()[0]))
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    return 1024 * most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES)[1:])
    parser.add_argument("--ways", nargs="+", default=WAYS)
    args, rows = parser.parse_args(), []
    runtime: dict[str, int] = {}
    for name in ("toy", *args.sizes):
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            blocks, largest = write_model(work / "base", *SIZES[name])
            (work / "text.txt").write_text(corpus.demo_text()[:1000], encoding="utf-8")
            for way in args.ways:
                flags = words("--model", work / "base", "--data", work / "text.txt", "--overwrite --out", work / "out")
                flags += words(SHORT, way, "--device cpu", "--pipeline-layers" * ("pipeline" in way))
                flags += [str(SIZES[name][0] // 2)] * 2 * ("pipeline" in way)
                found = peak_anonymous(torchrun(2, TRAIN, *flags))
                beyond = found - runtime.setdefault(way, found)
                each = 6 if "lean" in way else 4
                share = blocks / 2 * (BYTES if "4bit" in way else each) + each * largest
                limit = share + 3 * largest * (2 if "lean" in way else 4)
                rows += [[name, way, *(f"{n / 2**20:,.0f}" for n in (share, limit, beyond))]] * (name != "toy")
    table(["model", "flags", "own share, MiB", "with three tensors", "peak beyond the runtime"], rows)


if __name__ == "__main__":
    main()

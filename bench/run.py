"""Run one benchmark, and print its figures as Markdown. docs/benchmarks.md has their methods.

    python bench/run.py speed chats --data ~/data       one case; without a case, all of them
    python bench/run.py release --checkout ../v1        results, speed and memory beside another checkout
    python bench/run.py facts --toy                     tiny models and a few steps, to see that it runs

On a GPU, start with bench/gpu.sh.
"""

import argparse
import pkgutil
import tempfile
from pathlib import Path

from common import ENV, Options, machine

# Each is imported only when it is run, since some need packages that the others do not.
BENCHMARKS = {
    "speed": ("speed:against_peers", "speed and peak memory beside Trainer, TRL and a textbook DDP loop"),
    "release": ("speed:against_release", "losses, weights, speed and peak memory beside --checkout"),
    "prefixes": ("speed:prefixes", "the gain from shared prefixes, beside a --checkout that has none"),
    "balance": ("speed:balance", "--shares auto beside equal shares, with one rank slowed"),
    "sampling": ("sampling:sampling", "the sampler beside generate, generate_batch and llama.cpp"),
    "memory": ("large:memory", "the memory plan beside the measured peak"),
    "largest": ("large:largest", "the largest model that the planner fits on common cards"),
    "documents": ("documents:growth", "the time to read each kind of document, at ten times the size too"),
    "scratch": ("quality:scratch", "--size beside nanoGPT's recipe"),
    "size-rules": ("quality:size_rules", "the choices of --size beside their neighbours"),
    "lean": ("quality:lean", "--lean beside AdamW"),
    "persona": ("personas:names", "whether a default run teaches a name, a habit and every chat"),
    "length": ("personas:lengths", "the validation loss of --epochs auto beside fixed lengths"),
    "forgetting": ("forgetting:forgetting", "what a default run forgets and learns, beside --keep 0"),
    "classify": ("quality:classify", "exact answers on Banking77"),
    "facts": ("quality:facts", "whether notes become answers"),
    "baking": ("baking:baking", "whether --teacher self makes a model obey a system prompt that it does not see"),
    "rewards": ("grpo:learning", "whether --reward teaches a format and a task"),
    "grpo": ("grpo:against_trl", "--reward's speed, memory and learning beside TRL's GRPOTrainer"),
    "grpo-pcs": ("grpo:on_two_pcs", "--reward on two PCs beside one; needs root"),
    "mixing": ("quality:mixing", "a book with and without a share of chats"),
    "secrets": ("exports:secrets", "whether a model gives away the secrets in a chat log"),
    "exports": ("exports:speed", "how fast chat exports and mail are read, and secrets masked"),
    "slow-link": ("between_pcs:slow_link", "DDP, compression and local steps on a slow link; needs root"),
    "join": ("joining_pcs:join", "the join code's speed, secrecy and recovery; needs root, nftables and tcpdump"),
    "outer": ("between_pcs:outer", "the outer optimizer's settings"),
    "federated": ("between_pcs:federated", "federated training beside each client alone and pooled data"),
    "faults": ("faults:campaign", "kills and damaged files, under every strategy"),
}


def make_parser() -> argparse.ArgumentParser:
    listed = "\n".join(f"  {name:12}{purpose}" for name, (_, purpose) in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"benchmarks:\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="BENCHMARK")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a wrong one lists them all")
    parser.add_argument("--data", type=Path, default=Path(), help="the folder of the public data (default: this one)")
    parser.add_argument("--toy", action="store_true", help="the smallest size, whose figures mean nothing")
    parser.add_argument("--flags", default="", help="more flags for hometrain, as in --flags='--lora 8'")
    parser.add_argument("--rounds", type=int, help="turns of each side, or seeds (default: the benchmark's own)")
    parser.add_argument("--sides", nargs="+", help="for speed: ours, then the peers; for forgetting: 135M, 360M")
    parser.add_argument("--checkout", type=Path, help="another checkout of hometrain, which is the side `release`")
    parser.add_argument("--faults", type=int, default=53, help="for faults: how many in each case (default: 53)")
    parser.add_argument("--seed", type=int, default=0, help="for faults: which ones")
    return parser


def main() -> None:
    args = vars(make_parser().parse_args())
    benchmark = pkgutil.resolve_name(BENCHMARKS[args.pop("name")][0])
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as work:
        ENV["HOMETRAIN_CACHE"] = f"{work}/cache"
        benchmark(Options(Path(work), **args))


if __name__ == "__main__":
    main()

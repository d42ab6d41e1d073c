"""Is this the same run? Asked between the PCs at start-up, and of the checkpoint on resume."""

from dataclasses import asdict
from typing import Any

import architecture
import console
from checkpoint import Saved
from config import Config, spelling
from control import Ranks
from errors import UserError
from job import Job

# A run cannot go on if one of these changes, nor if the model, the tokenizer or the data do.
FIXED = (
    *("from_scratch", "layers", "heads", "width", "lora", "quantize", "optimizer"),
    *("seq_len", "batch_size", "seed", "federated"),
)
ANNOUNCED = (
    *("lr", "min_lr", "warmup_steps", "max_steps", "betas", "weight_decay", "grad_clip", "dropout"),
    *("compress", "powersgd_rank", "local_steps", "outer_lr", "outer_momentum"),
    *("epsilon", "noise_multiplier", "delta", "per_example_clip"),
)
# Each PC has its own paths and hardware. Only rank 0 writes, so only its --out and --overwrite count.
PER_PC = (
    *("model", "tokenizer", "data", "val_data", "text_field", "encoding", "trust_remote_code", "device", "backend"),
    *("micro_batch_size", "memory_gb", "activation_checkpointing", "compile", "timeout"),
    *("out", "overwrite", "tensorboard"),
)


def settings(cfg: Config) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(cfg).items()}


def shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else "unset" if value is None else str(value)


def compare_flags(cfg: Config, ranks: Ranks) -> None:
    """First of all, since ranks with different flags would not even ask each other the same questions."""
    mine = {name: value for name, value in settings(cfg).items() if name not in PER_PC + ("shares",) * cfg.federated}
    mine["tokenizer"] = cfg.tokenizer if cfg.trains_tokenizer else None
    first, *others = ranks.peers.gather(mine)
    for rank, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            pairs = [f"{spelling(name)} ({shown(first.get(name))} and {shown(other.get(name))})" for name in names]
            raise UserError(f"rank 0 and rank {rank} differ in {', '.join(pairs)}; give every PC the same flags")


def differing(old: dict[str, str], new: dict[str, str]) -> list[str]:
    names = [name for name in old if name in new and old[name] != new[name]]
    # Other tokens follow from another tokenizer, and other held-out text from other data.
    hidden = ["data", "validation data"] if "tokenizer" in names else ["validation data"] if "data" in names else []
    return [name for name in names if name not in hidden]


def identify(job: Job) -> dict[str, str]:
    """Hashes of the model, the tokenizer and the data, checked against the other ranks' and the checkpoint's."""
    peers = job.ranks.peers
    digests = (
        {"tokenizer": job.digests["tokenizer"]} if job.cfg.federated else job.digests
    )  # a client's data is its own
    mine = {"model": architecture.fingerprint(job.cfg), **digests} if peers.local_rank == 0 else None
    first, *others = peers.gather(mine)
    for rank, other in enumerate(others, 1):
        if other and (names := differing(first, other)):
            raise UserError(f"rank {rank} has a different {' and '.join(names)} than rank 0; copy the same files to it")
    if job.saved:
        compare_with_checkpoint(job.cfg, first, job.saved)
    return dict(first)


def compare_with_checkpoint(cfg: Config, identity: dict[str, str], saved: Saved) -> None:
    old, new = settings(Config()) | saved.state["settings"], settings(cfg)  # a flag may be newer than the checkpoint
    changes = [f"{spelling(n)} ({shown(old[n])}, now {shown(new[n])})" for n in FIXED if old[n] != new[n]]
    if bool(old["epsilon"] or old["noise_multiplier"]) != cfg.private:  # one step without noise voids the guarantee
        changes.append(f"privacy ({'off, now on' if cfg.private else 'on, now off'})")
    was = {
        "model": old["model"],
        "tokenizer": old["tokenizer"] or old["model"],
        "data": old["data"] or "the demo",
        "validation data": old["val_data"] or f"--val-fraction {shown(old['val_fraction'])}",
    }
    changes += [f"{name} (from {shown(was[name])})" for name in differing(saved.state["identity"], identity)]
    if changes:
        raise UserError(
            f"the run in {cfg.folder} has a different {', '.join(changes)}; "
            "restore that, choose another --out, or start anew with --overwrite"
        )
    for name in ANNOUNCED:
        if old[name] != new[name] and not cfg.eval_only and (cfg.local_steps or "outer" not in name):
            console.row("changed", f"{spelling(name)} from {shown(old[name])} to {shown(new[name])}")

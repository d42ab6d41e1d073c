"""Is this the same run? Asked between the PCs at start-up, and of the checkpoint on resume."""

from dataclasses import asdict, fields
from typing import Any

import technique
from checkpoint import Saved
from config import Config, spelling
from control import Ranks
from errors import UserError
from job import Job
from modeling import architecture
from runtime import console

# A run cannot go on if one of these changes, nor if the model, the tokenizer or the data do.
FIXED = (
    *("from_scratch", "layers", "heads", "width", "lora", "quantize", "optimizer"),
    *("lora_alpha", "lora_targets", "add_tokens", "lean", "seq_len", "batch_size", "seed", "federated"),
    *("dpo", "data_weights"),
)
# Each PC has its own paths and hardware. Only rank 0 writes, so only its --out and --overwrite count.
PER_PC = (
    *(
        "model",
        "tokenizer",
        "data",
        "val_data",
        "text_field",
        "encoding",
        "clean",
        "chat_template",
        "trust_remote_code",
        "device",
        "backend",
    ),
    *("micro_batch_size", "memory_gb", "activation_checkpointing", "compile", "timeout", "cards", "inputs_on_host"),
    *("out", "overwrite", "tensorboard", "skip_merge"),
)
# These change no result, or are checked by the content that they name. A change of any other flag is announced.
UNSAID = (
    *PER_PC,
    *("val_fraction", "epochs", "precision", "shares", "shard", "offload", "pipeline", "pipeline_layers", "bucket_mb"),
    *("log_every", "eval_every", "save_every", "stop_after", "eval_only", "dry_run", "show_rows"),
    *("rules", "vocabulary", "token_rows"),  # a run takes these from its checkpoint
)
ANNOUNCED = tuple(item.name for item in fields(Config) if item.name not in FIXED + UNSAID)


def settings(cfg: Config) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(cfg).items()}


def shown(value: Any) -> str:
    return "unset" if value in (None, []) else " ".join(map(str, value)) if isinstance(value, list) else str(value)


def compare_flags(cfg: Config, ranks: Ranks) -> None:
    """First of all, since ranks with different flags would not even ask each other the same questions."""
    own = (*PER_PC, "shares") if technique.of(cfg).own_data else PER_PC
    mine = {name: value for name, value in settings(cfg).items() if name not in own}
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
    digests = {"tokenizer": job.digests["tokenizer"]} if technique.of(job.cfg).own_data else job.digests
    # Every rank has read the data by itself, and a file may have changed in between.
    mine = {"model": architecture.fingerprint(job.cfg), **digests} if peers.local_rank == 0 else digests
    first, *others = peers.gather(mine)
    for rank, other in enumerate(others, 1):
        if names := differing(first, other):
            raise UserError(f"rank {rank} has a different {' and '.join(names)} than rank 0; copy the same files to it")
    if job.saved:
        compare_with_checkpoint(job.cfg, first, job.saved)
    return dict(first)


def compare_with_checkpoint(cfg: Config, identity: dict[str, str], saved: Saved) -> None:
    if cfg.eval_only:  # any text may be scored, and score.py has seen to the flags
        if names := differing(saved.state["identity"], {name: identity[name] for name in ("model", "tokenizer")}):
            raise UserError(
                f"the run in {cfg.folder} began from another {names[0]}; name that, or choose another --out"
            )
        return
    old, new = settings(Config()) | saved.state["settings"], settings(cfg)  # a flag may be newer than the checkpoint
    changes = [f"{spelling(n)} ({shown(old[n])}, now {shown(new[n])})" for n in FIXED if old[n] != new[n]]
    changes += technique.of(cfg).changes_since(old)
    was = {
        "model": old["model"],
        "tokenizer": old["tokenizer"] or old["model"],
        "data": old["data"] or "the demo",
        "validation data": old["val_data"] or f"--val-fraction {shown(old['val_fraction'])}",
    }
    changes += [f"{name} (from {shown(was[name])})" for name in differing(saved.state["identity"], identity)]
    causes = [name for name in ("chat_template", "clean") if changes and old[name] != new[name]]
    changes += [f"{spelling(name)} ({shown(old[name])}, now {shown(new[name])})" for name in causes]
    if changes:
        raise UserError(
            f"the run in {cfg.folder} has a different {', '.join(changes)}; "
            "restore that, choose another --out, or start anew with --overwrite"
        )
    for name in ANNOUNCED:
        if old[name] != new[name]:
            console.row("changed", f"{spelling(name)} from {shown(old[name])} to {shown(new[name])}")

"""Checks that this is the same run: the same flags, model and data on every PC, and as in the checkpoint."""

from pathlib import Path
from typing import Any

from checkpoint import Saved
from config import Config, flag_defaults, flags_that_are, objective_flags, spelling
from control import Ranks
from errors import UserError
from flags.arguments import Resume
from job import Job
from modeling import fingerprint
from run_files import origin
from system import console, storage
from technique import Plain

# Each flag in config.py declares its own rule.
FIXED, ANNOUNCED = flags_that_are(Resume.FIXED), flags_that_are(Resume.ANNOUNCED)
PER_PC = flags_that_are(Resume.PER_PC)
OF_THE_TOKENS = ("chat_template", "clean", "no_mask", "speaker", "teacher_system")  # a change alters the tokens


def settings(cfg: Config) -> dict[str, Any]:
    """The flags as a checkpoint and the summary record them."""
    return _as_json({name: getattr(cfg, name) for name in flag_defaults()} | {"unsplit": cfg.forbids_a_split})


def _as_json(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()}


def shown(value: Any) -> str:
    return "unset" if value in (None, []) else " ".join(map(str, value)) if isinstance(value, list) else str(value)


def compare_between_ranks(technique: Plain, ranks: Ranks) -> None:
    """Refuse different flags. This comes first, since such ranks would not even ask each other the same questions."""
    cfg, own = technique.cfg, (*PER_PC, "shares") if technique.own_data else PER_PC
    mine = {name: value for name, value in settings(cfg).items() if name not in own}
    mine["tokenizer"] = cfg.tokenizer if cfg.trains_tokenizer else None
    mine["compile"] = cfg.lean and cfg.compile  # its update rounds otherwise, so the replicas would drift apart
    mine |= {name: bool(getattr(cfg, name)) for name in objective_flags() if name in own}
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


def models_read(cfg: Config) -> dict[str, str]:
    """List the models that get a fingerprint, by their role. A tokenizer gets one only if a run has written it."""
    names = {"model": None if cfg.from_scratch else cfg.model, "base": cfg.base if cfg.base != cfg.model else None}
    names["teacher"] = next(iter(cfg.other_models), None)
    names["tokenizer"] = cfg.tokenizer if cfg.tokenizer and origin.FILE in storage.ours(Path(cfg.tokenizer)) else None
    return {role: name for role, name in names.items() if name}


def identify(job: Job) -> dict[str, str]:
    """Hashes of the model, the tokenizer and the data, checked against the other ranks' and the checkpoint's."""
    cfg, saved, models = job.cfg, job.saved, job.origin.models
    model = " ".join(models[role].fingerprint for role in ("model", "base") if role in models)
    identity = _agreed(job, {"model": model or fingerprint.of_the_config(cfg)})
    if not saved:
        return identity
    stored, as_stored = saved.state["identity"]["model"], dict(identity)
    if job.ranks.peers.from_rank_0(lambda: stored != identity["model"] and fingerprint.matches(cfg, stored)):
        as_stored["model"] = stored  # an earlier release hashed the same model in another way
    _check_against_the_checkpoint(job, as_stored)
    for name, (old, new) in changes_since(saved, cfg).items():
        console.row("changed", f"{spelling(name)} from {shown(old)} to {shown(new)}")
    return identity


def check_inputs(job: Job) -> None:
    """Make those of identify's checks that do not need the model's weights."""
    _check_against_the_checkpoint(job, _agreed(job, {}))


def confirm_models(job: Job) -> None:
    """Refuse models that have changed since their fingerprints were taken. Call it once the weights are loaded."""
    peers, changed = job.ranks.peers, None
    peers.gather()  # every rank has read them
    if peers.local_rank == 0:
        for role, name in models_read(job.cfg).items():
            if (was := job.origin.models.get(role)) and fingerprint.of(name, was.revision) != was.fingerprint:
                changed = changed or name
    if changed := next(filter(None, peers.gather(changed)), None):
        raise UserError(f"{changed} has changed or moved while the run was starting; run the command again")


def _agreed(job: Job, more: dict[str, str]) -> dict[str, str]:
    """Return the digests of the run's inputs, with `more`, and refuse the run if any rank has others."""
    digests = {"tokenizer": job.digests["tokenizer"]} if job.technique.own_data else job.digests
    # Every rank has read the data by itself, and a file may have changed in between.
    first, *others = job.ranks.peers.gather(more | digests | job.objective.digests())
    for rank, other in enumerate(others, 1):
        if names := differing(first, other):
            read = {"data": job.cfg.data, "validation data": job.cfg.val_data or job.cfg.data}
            files = " ".join(path for name in names for path in read.get(name, ()))
            again = f", or if {files} has just been changed, run the command again" if files else ""
            raise UserError(
                f"rank {rank} has a different {' and '.join(names)} than rank 0; copy the same files to it{again}"
            )
    return dict(first)


def _check_against_the_checkpoint(job: Job, identity: dict[str, str]) -> None:
    if not job.saved:
        return
    if not job.cfg.eval_only:
        return _refuse_changes(job.technique, identity, job.saved)
    # Any text may be scored, and planning/scoring.py has seen to the flags.
    if names := [name for name in differing(job.saved.state["identity"], identity) if name in ("model", "tokenizer")]:
        raise UserError(
            f"the run in {job.cfg.folder} began from another {names[0]}; name that, or choose another --out"
        )


def changes_since(saved: Saved, cfg: Config) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each flag that will change the run's further steps."""
    old, new = saved_settings(saved), settings(cfg)
    names = ANNOUNCED if saved.state["step"] < cfg.max_steps and cfg.last_step else ()  # else no step would have them
    return {name: (old[name], new[name]) for name in names if old[name] != new[name]}


def saved_settings(saved: Saved) -> dict[str, Any]:
    """The checkpoint's flags. One that is newer than the checkpoint, such as a user's own, has its default."""
    return _as_json(flag_defaults() | {"unsplit": False} | saved.state["settings"])


def _refuse_changes(technique: Plain, identity: dict[str, str], saved: Saved) -> None:
    cfg, old, new = technique.cfg, saved_settings(saved), settings(technique.cfg)
    fixed = [name for name in FIXED if name != "seq_len" or not cfg.prompt_reader]  # there it only limits the replies

    def change(name: str) -> str:
        return f"{spelling(name)} ({shown(old[name])}, now {shown(new[name])})"

    changes = [change(name) for name in fixed if old[name] != new[name]]
    changes += technique.changes_since(old)
    named = [name for name in objective_flags() if name in PER_PC]  # such as a teacher, whose content is compared below
    changes += [change(name) for name in named if bool(old[name]) != bool(new[name])]
    was = {
        "model": old["model"],
        "tokenizer": old["tokenizer"] or old["model"],
        "data": old["data"] or "the demo",
        "validation data": old["val_data"] or f"--val-fraction {shown(old['val_fraction'])}",
    }
    changes += [
        f"{name} (from {shown((old | was).get(name))})" for name in differing(saved.state["identity"], identity)
    ]
    if changes:
        changes += [change(name) for name in OF_THE_TOKENS if old[name] != new[name]]
        raise UserError(
            f"the run in {cfg.folder} has a different {', '.join(changes)}; "
            "restore that, choose another --out, or start anew with --overwrite"
        )

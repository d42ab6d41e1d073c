"""--eval-only: the loss as perplexity and bits per byte."""

import json
import math
import re
from typing import Any

import numpy as np

import corpus
from checkpoint import Saved
from config import Config, objective_flags
from job import Job
from reading.sources import SCORES, find
from running import best_files, identity, origin, report, run_folder, summary
from system import checksums, console, storage
from technique import Plain
from tokenizing.rows import Rows

OF_THE_LOSS = objective_flags().keys() & identity.FIXED  # the objectives that a score of the run's own files needs
_FILES = ("data", "val_data")


def holds_out_alike(technique: Plain, old: dict[str, Any]) -> bool:
    """Whether the run with those settings held out the same documents. Privacy and federation choose others."""
    return technique.own_data == old["federated"] and not technique.changes_since(old)


def names_the_runs_files(cfg: Config, saved: Saved) -> bool:
    """By their content, unless the run has no fingerprints of them."""
    old, known = saved.state["settings"], saved.state["origin"].get("data")
    if known:
        named = {flag: find(getattr(cfg, flag), None, "aozora" in old["clean"])[0] for flag in _FILES}
        held_out = {source.identity for source in named["val_data"]}
        named["data"] = [source for source in named["data"] if source.identity not in held_out]
        found = {flag: origin.of_data(corpus.Corpus(sources, None, None)) for flag, sources in named.items() if sources}
        return found == {flag: each["fingerprint"] for flag, each in known.items()}
    return all(list(getattr(cfg, name)) == old[name] for name in _FILES)


def count_targets(val: Rows) -> np.ndarray:
    """How often each token is a target."""
    counts = np.zeros(0, dtype=np.int64)
    for start in range(0, len(val), 1024):  # the file may be larger than memory
        some = (val[number] for number in range(start, min(start + 1024, len(val))))
        found = np.bincount(np.concatenate([ids[1:][wanted] for ids, wanted in some]), minlength=len(counts))
        found[: len(counts)] += counts
        counts = found
    return counts


def token_bytes(tokenizer: Any, token: int) -> int:
    """A token's length in UTF-8. It is decoded after another, since the first of a text can lose its space."""
    before, both = (
        tokenizer.decode([tokenizer.eos_token_id, *ids], clean_up_tokenization_spaces=False) for ids in ([], [token])
    )
    text, name = both[len(before) :], tokenizer.convert_ids_to_tokens(token)
    if "\ufffd" not in text or "\ufffd" in name:
        return len(text.encode())
    # A part of a character: one byte by its number, or else a letter for each byte.
    return 1 if re.fullmatch(r"<0x\w\w>", name) else len(name)


def text_bytes(tokenizer: Any, counts: np.ndarray) -> int:
    """Special tokens, such as the end of a document, stand for no text."""
    special = {*tokenizer.all_special_ids, *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)}
    return sum(int(counts[i]) * token_bytes(tokenizer, i) for i in set(np.flatnonzero(counts).tolist()) - special)


def measure(job: Job, loss: float) -> dict[str, Any]:
    """The loss as perplexity and as bits per byte. All ranks call it."""
    technique, tokenizer, counts = job.technique, job.tokenizer, count_targets(job.val)
    targets, size = int(counts.sum()), text_bytes(tokenizer, counts)
    if (unknown := tokenizer.unk_token_id) not in (None, tokenizer.eos_token_id) and counts[unknown:][:1].any():
        console.warn(f"{counts[unknown]:,} targets are the unknown token, so this does not compare across tokenizers")
    if technique.own_data and not technique.secret_data:  # the loss is then the mean over all the clients' targets
        told = job.ranks.peers.gather([targets, size])
        targets, size = map(sum, zip(*(told[team[0]] for team in job.workers), strict=True))
    return {
        "perplexity": math.exp(loss) if loss < 700 else None,  # beyond that, no float holds it
        "bits_per_byte": loss * targets / math.log(2) / size if size else None,
        "targets": targets,
        "bytes": size,
    }


def is_the_runs_validation(job: Job, saved: Saved) -> bool:
    cfg, old, digests = job.cfg, saved.state["settings"], saved.state["identity"]
    changed = any(getattr(cfg, name) != old.get(name) for name in ("seq_len", *OF_THE_LOSS))
    if changed or not holds_out_alike(job.technique, old):
        return False
    if "data" not in digests:
        same_part = bool(cfg.val_data) or (job.train is not job.val and cfg.val_fraction in (None, old["val_fraction"]))
        return same_part and names_the_runs_files(cfg, saved)
    return all(digests[name] == job.digests[name] for name in ("validation data", *([] if cfg.val_data else ["data"])))


def finish(job: Job, reached: dict[str, Any], facts: dict[str, Any], matches: dict[str, Any] | None = None) -> None:
    """Record the score and print it. All ranks call it, with what the summary would say and the exact matches."""
    cfg, loss, step = job.cfg, reached["val_loss"], reached["steps"]
    if loss is None:
        return console.say("stopped before the end of the file, so there is no score")
    by_rank = summary.memory_by_rank(job)
    if not job.objective.scores_text:
        score = {"bits_per_byte": None, **facts, **(matches or {})}
        job.ranks.peers.from_rank_0(lambda: record(job, reached, facts, score, by_rank))
        pairs = console.plural(len(job.val), "pair" if job.objective.reads_pairs else "row")
        details = report.details(facts, len(job.val))
        return console.say(f"{cfg.folder} at step {step}: loss {loss:.4f}{details}, over {pairs}")
    score = measure(job, loss) | (matches or {})
    job.ranks.peers.from_rank_0(lambda: record(job, reached, facts, score, by_rank))
    if job.saved and (best := best_files.exports(cfg.folder)):
        path = console.quoted(best[0])
        console.row("hint", f"this is the run's last step; for its best, give --model {path} and no --out")
    numbers = {"loss": loss, "perplexity": score["perplexity"], "bits per byte": score["bits_per_byte"]}
    console.say(
        f"{f'{cfg.folder} at step {step}' if job.saved else cfg.model}: "
        + ", ".join(f"{name} {value:.4f}" for name, value in numbers.items() if value is not None)
        + f", over {console.plural(score['targets'], 'target')} ({console.plural(score['bytes'], 'byte')})"
    )


def _fingerprints(job: Job) -> dict[str, str | None]:
    """Of what was scored, since a name may stand for other content tomorrow. For a run, the model is its base."""
    model, data = job.origin.models.get("model"), job.origin.data.get("val_data") or job.origin.data.get("data")
    return {"model": model.fingerprint if model else None, "data": data["fingerprint"] if data else None}


def record(
    job: Job, reached: dict[str, Any], facts: dict[str, Any], score: dict[str, Any], by_rank: dict[str, Any]
) -> None:
    """A run's summary speaks of its own validation data. The score of anything else must not replace that."""
    cfg, speed = job.cfg, {"tokens_per_s": None, "wait_share": None} | by_rank
    if not job.saved:
        summary.write(job, reached | score, facts, speed, trained=False)
    elif is_the_runs_validation(job, job.saved):
        known = run_folder.read_json(cfg.folder / "summary.json").get("steps") == reached["steps"]
        if known or not (cfg.folder / run_folder.LEDGER).exists():  # a new summary would lack the epsilon
            summary.write(job, reached, facts, speed, trained=False)
    if job.train is job.val:  # a whole file
        row = {"model": cfg.model, "step": reached["steps"], "data": list(cfg.val_data or cfg.data)}
        row |= {"seq_len": cfg.seq_len, "loss": reached["val_loss"], **score}
        row |= {"fingerprints": _fingerprints(job)}
        rows = [*report.read_rows(cfg.folder / SCORES), checksums.sealed(row)]
        storage.write_text(cfg.folder / SCORES, "".join(json.dumps(row) + "\n" for row in rows))

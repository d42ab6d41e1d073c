"""The command behind --eval-only: a model's loss on a text, as perplexity and bits per byte, and its marked answers."""

import json
import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import corpus
from checkpoint import Saved
from config import Config, objective_flags
from data import Loader
from errors import Stopped, UserError
from job import Job
from model import LanguageModel
from reading.sources import REPORT, RUN_MARKER, SCORED_ANSWERS, SCORES, find, find_as_in_version_3
from run_files import exports, marking, metrics_log, origin, page
from running import identity, resume, run_folder, summary
from running.answering import CannotSample
from running.samples import Samples
from running.saving import StopThread
from strategy import Strategy
from system import checksums, console, storage
from technique import Plain
from tokenizing.rows import Rows

OF_THE_LOSS = objective_flags().keys() & identity.FIXED  # the objectives that a score of the run's own files needs
_FILES = ("data", "val_data")


def holds_out_alike(technique: Plain, old: dict[str, Any]) -> bool:
    """Whether the run with those settings held out the same documents. Privacy and federation choose others."""
    return technique.own_data == old["federated"] and not technique.changes_since(old)


def names_the_runs_files(cfg: Config, saved: Saved) -> bool:
    """Whether the flags name the data that the run read: by content, or by name if the run has no fingerprints."""
    old, known = saved.state["settings"], saved.state["origin"]["data"]
    if known:
        finder = find_as_in_version_3 if saved.state["reading"]["version"] == 3 else find
        named = {flag: finder(getattr(cfg, flag), None, "aozora" in old["clean"])[0] for flag in _FILES}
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
    """The UTF-8 bytes of these targets. Special tokens, such as the end of a document, stand for no text."""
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


@dataclass
class Score:
    """What `Run(...)` gives under --eval-only. It scores in begin(), which ends the loop, and finish() reports."""

    job: Job
    identity: dict[str, str]
    strategy: Strategy
    model: LanguageModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    loader: Loader
    start: resume.Position
    samples: Samples
    val_loss: float | None = None

    def __post_init__(self) -> None:
        job = self.job
        self.cfg, self.peers, self.step = job.cfg, job.ranks.peers, self.start.step
        identity.confirm_models(job)
        if self.cfg.samples is None and not self.cfg.prompts:  # only training takes samples unasked
            self.samples.prompts = []
        self.base_replies = self.replies() if job.saved else None
        if job.saved:  # the memory plan has no room for the optimizer's state
            resume.load(job, job.saved, self.strategy, self.model, self.optimizer, _is_not_the_optimizers)
        self.strategy = summary.with_each_source(self.strategy, job)
        self.peers.has_work_to_save = True
        if job.ranks.rank == 0 and not (self.cfg.folder / RUN_MARKER).exists():
            run_folder.mark(self.cfg.folder, job.run_id)
        self.stop_thread = StopThread(job.ranks, self.finish)

    def begin(self) -> None:
        job, evaluate = self.job, partial(self.strategy.val_loss, self.job, self.model, self.loader)
        loss = self.stop_thread.evaluate(self.model, evaluate, self.finish) if job.technique.whole_model else evaluate()
        if not math.isfinite(loss):
            raise UserError("the model's loss on this text is not finite; try --precision fp32, or check its weights")
        self.val_loss, details = loss, summary.details(self.strategy.facts(), len(job.val))
        console.say(f"step {self.step}  {job.objective.in_words(loss)}{details}")
        raise Stopped  # on every rank: the loop ends before it asks a technique for its batches

    def finish(self) -> None:
        """Record the score and print it."""
        self.stop_thread.closed.set()
        job, cfg, facts, matches = self.job, self.cfg, self.strategy.facts(), self.mark_answers()
        if job.objective.failure:
            raise UserError(job.objective.failure)
        if (loss := self.val_loss) is None:
            return console.say("stopped before the end of the file, so there is no score")
        by_rank = summary.memory_by_rank(job)
        score: dict[str, Any] = measure(job, loss) if job.objective.scores_text else {"bits_per_byte": None, **facts}
        score |= matches
        self.peers.from_rank_0(lambda: self.record(facts, score, by_rank))
        scored = f"{cfg.folder} at step {self.step}" if job.saved else cfg.model
        if not job.objective.scores_text:
            rows = console.plural(len(job.val), "pair" if job.objective.reads_pairs else "row")
            details = summary.details(facts, len(job.val))
            result = job.objective.in_words(loss).removeprefix("validation ").removeprefix("held-out ")
            return console.say(f"{scored}: {result}{details}, over {rows}")
        if job.saved and (best := exports.best_exports(cfg.folder)):
            path = console.quoted(best[0])
            console.row("hint", f"this is the run's last step; for its best, give --model {path} and no --out")
        numbers = {"loss": loss, "perplexity": score["perplexity"], "bits per byte": score["bits_per_byte"]}
        console.say(
            f"{scored}: "
            + ", ".join(f"{name} {value:.4f}" for name, value in numbers.items() if value is not None)
            + f", over {console.plural(score['targets'], 'target')} ({console.plural(score['bytes'], 'byte')})"
        )

    def replies(self) -> list[list[int]] | None:
        try:
            return self.samples.replies(self.samples.prompts)
        except CannotSample as error:
            raise UserError(f"the model could not be sampled ({error}); --samples 0 scores only its loss") from None

    def mark_answers(self) -> dict[str, Any]:
        """Write every answer to a file, and return their score. Answers to --prompts have none, and are printed."""
        if not (replies := self.replies()):
            return {}
        folder, rows = self.cfg.folder, self.samples.marked(self.step, self.samples.prompts, replies, self.base_replies)
        score = marking.totals(rows) if all("expected" in row for row in rows) else {}
        if self.job.ranks.rank == 0:
            names = [self.cfg.prompts] if self.cfg.prompts else self.cfg.val_data or self.cfg.data
            rows = [row | {"data": " ".join(names)} for row in rows]
            metrics_log.write_rows(folder / SCORED_ANSWERS, rows, ensure_ascii=False)
            page.update_scores(folder, self.step, identity.settings(self.cfg))
        if score:
            marking.show("answers", score)
            console.row("", f"{folder / SCORED_ANSWERS} has them all, and {REPORT} lists the wrong ones")
            return score
        for row in rows:
            for label, key in (("prompt", "prompt"), ("base", "base_answer"), ("answer", "answer")):
                if key in row:
                    console.row(label, row[key])
        return {}

    def record(self, facts: dict[str, Any], score: dict[str, Any], by_rank: dict[str, Any]) -> None:
        """Add to scores.jsonl, and write summary.json unless it is of a run that has other validation data."""
        job, cfg, speed = self.job, self.cfg, {"tokens_per_s": None, "wait_share": None} | by_rank
        reached = {"steps": self.step, "tokens": self.start.tokens, "val_loss": self.val_loss}
        if not job.saved:
            summary.write(job, reached | score, facts, speed, trained=False)
        elif is_the_runs_validation(job, job.saved):
            known = checksums.read_record(cfg.folder / "summary.json").get("steps") == self.step
            if known or not (cfg.folder / run_folder.LEDGER).exists():  # a new summary would lack the epsilon
                summary.write(job, reached, facts, speed, trained=False)
        if job.train is job.val:  # a whole file
            row = {"model": cfg.model, "step": self.step, "data": list(cfg.val_data or cfg.data)}
            row |= {"seq_len": cfg.seq_len, "loss": self.val_loss, **score, "fingerprints": _fingerprints(job)}
            _append(cfg.folder / SCORES, checksums.sealed(row))


def _append(path: Path, row: dict[str, Any]) -> None:
    """Add a line, and leave every byte that is there as it is."""
    is_torn = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with open(path, "a", encoding="utf-8") as file:
        file.write("\n" * is_torn + json.dumps(row) + "\n")
    storage.flush(path)


def _is_not_the_optimizers(key: str) -> bool:
    return "optimizer" not in key.split("/")


def _fingerprints(job: Job) -> dict[str, str | None]:
    """The fingerprints of what was scored, since a name may stand for other content later. A run gives its base's."""
    model, data = job.origin.models.get("model"), job.origin.data.get("val_data") or job.origin.data.get("data")
    return {"model": model.fingerprint if model else None, "data": data["fingerprint"] if data else None}

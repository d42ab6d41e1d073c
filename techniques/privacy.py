"""--epsilon or --noise-multiplier: DP-SGD, with one document or conversation as the protected unit.

Each step draws every document with probability batch size / documents, clips each one's gradient, adds
Gaussian noise to the sum, and divides by the batch size that was expected. docs/privacy.md says what
that guarantees. The randomness comes from the operating system and is never stored: whoever knew it
could take the noise out again.
"""

import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from control import Ranks
from data import Batch, Loader, Share, StepSampler
from errors import UserError, import_extra
from job import Job
from model import LanguageModel
from planning.records import MemoryBudget, ModelProfile
from running import run_folder
from strategy import Outcome, Strategy
from system import checksums, console, launcher
from system.shares import divide
from technique import Plain
from techniques.ledger import LEAST_NOISE, Ledger
from techniques.per_example import Clipper
from techniques.timing import Spans, waited
from tokenizing.rows import Row, Rows

SEED_BYTES = 32
NOISE_CHUNK = 2**22  # numbers drawn at once


class Technique(Plain):
    secret_data, whole_steps = True, False
    recomputes = False  # Opacus keeps every layer's input anyway
    lets_blocks_stream = False  # its gradients of single documents have not been checked with that
    replaces = ("batches", "wrap", "gradients")  # the guarantee rests on these

    def check(self, ranks: Ranks) -> None:
        import_extra("opacus", "private training")

    def changes_since(self, settings: dict[str, Any]) -> list[str]:
        was_private = super().changes_since(settings)  # which is the only thing that a plain run objects to
        return [] if was_private else ["privacy (off, now on)"]

    def most_rows(self, ranks: Ranks) -> int:
        return self.cfg.batch_size if self.cfg.lora else 1  # a whole model goes one example at a time

    def rows_asked(self) -> int | None:
        return self.cfg.micro_batch_size if self.cfg.lora else None

    def memory(
        self, profile: ModelProfile, rows: int, budget: MemoryBudget, parts: dict[str, float]
    ) -> dict[str, float]:
        noise = {"noise": self.host_memory(profile, budget.ranks)} if budget.kind == "cpu" else {}
        return {"per example": 4 * rows * profile.trainable, **noise}

    def host_memory(self, profile: ModelProfile, ranks: int) -> int:
        """This rank's part of a step's noise."""
        return 4 * profile.trainable // ranks


def apply(plain: Strategy, job: Job) -> Strategy:
    return plain if job.cfg.eval_only else Private(plain, job).strategy()  # a score takes no step, and needs no ledger


def secret_generator(seed: bytes | None = None) -> np.random.Generator:
    """A generator for the noise and the sampling. It is numpy's, since torch's keeps only 32 bits of a seed."""
    return np.random.default_rng(int.from_bytes(seed or secrets.token_bytes(SEED_BYTES), "little"))


def draw_noise(count: int) -> Tensor:
    return torch.from_numpy(secret_generator().standard_normal(count, dtype=np.float32))


class PoissonSampler(StepSampler):
    """Every rank makes the same draw over all the documents, and takes its share of it."""

    random: np.random.Generator

    def __iter__(self) -> Iterator[Share]:
        for step in self.steps:
            drawn = np.flatnonzero(self.random.random(len(self.rows)) < self.batch_size / len(self.rows))
            mine = divide(self.rows.lengths[drawn].tolist(), self.shares.weights)[self.rank]
            yield Share(step, drawn[mine].tolist(), int(self.rows.targets[drawn].sum()))


class OnePerLine(Loader):
    def arrange(self, rows: Rows, numbers: Sequence[int]) -> Iterator[list[list[Row]]]:
        """Give each document a line of its own, since gradients are clipped line by line."""
        numbers = sorted(numbers, key=lambda number: -rows.lengths[number])
        for start in range(0, len(numbers), self.micro_batch_size):
            yield [[rows[number]] for number in numbers[start : start + self.micro_batch_size]]


class Private:
    """The strategy's functions for DP-SGD. Under --federated, `job` is one client's, with only its ranks."""

    def __init__(self, plain: Strategy, job: Job) -> None:
        cfg, ranks, documents = job.cfg, job.ranks, len(job.train)
        self.plain, self.sending, self.drawers = plain, Spans(ranks), ThreadPoolExecutor(torch.get_num_threads())
        if cfg.batch_size >= documents:
            raise UserError(
                f"a private run needs more documents than --batch-size {cfg.batch_size}, and there are {documents:,} "
                "(a text file is one); lower it, or give each document a record or a file of its own"
            )
        if (cfg.delta or 0) >= 1 / documents:
            raise UserError(f"--delta {cfg.delta:g} would allow one of {documents:,} documents to leak whole; lower it")
        if (cfg.noise_multiplier or LEAST_NOISE) < LEAST_NOISE:
            raise UserError(f"--noise-multiplier below {LEAST_NOISE} gives no bound worth stating; raise it")
        self.ledger = None
        self.first_step = self.entered = step = job.saved.state["step"] if job.saved else 0
        if ranks.rank == 0:
            anew, guest = not step and run_folder.overwrites(cfg), ranks.peers.rank > 0
            name = launcher.client(ranks.peers.rank)
            new = job.saved is not None and name not in (job.saved.state.get("clients") or [name])
            self.ledger = Ledger(cfg, documents, job.digests["data"], step, anew, guest, new, job.reread)
            console.row("privacy", self.ledger.description)
        if (spent := Path(cfg.model).parent / run_folder.LEDGER).exists():
            if not job.saved and checksums.read_record(spent).get("data") == job.digests["data"]:
                raise UserError(
                    f"{cfg.model} has already spent a budget on these documents, which this run would not count; "
                    f"go on with --resume {console.quoted(spent.parent)}, more --epochs and the --epsilon for both"
                )
            console.warn(f"privacy budgets add up: {cfg.model} has spent one already, which this run does not count")
        ranks.peers.gather()  # the accountant can take a while, and here there is no time-out
        (by_rank,) = ranks.exchange([self.ledger.noise if self.ledger else 0])
        self.noise = by_rank[0]

    def strategy(self) -> Strategy:
        return replace(
            self.plain,
            batches=self.batches,
            wrap=self.wrap,
            gradients=self.gradients,
            agree=lambda ranks, mine: self.plain.agree(ranks, waited(mine, self.sending.take())),
            after_step=self.after_step,
            export=self.export,
            facts=lambda: self.plain.facts() | (self.ledger.facts() if self.ledger else {}),
        )

    def wrap(self, job: Job, model: LanguageModel) -> nn.Module:
        """Leave the model unwrapped, since DDP would add the gradients up before they are clipped."""
        self.clipper = Clipper(job, model)
        job.ranks.start_alike(model)
        return model

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        seed = torch.tensor(list(secrets.token_bytes(SEED_BYTES)), dtype=torch.uint8)
        dist.broadcast(seed, group_src=0, group=job.ranks.control)  # not through the store, which another client holds
        sampler = PoissonSampler(job.train, job.cfg, job.shares, job.ranks.rank, done)
        sampler.random = secret_generator(seed.numpy().tobytes())
        size = loader.micro_batch_size if self.clipper.hooks and loader.traits.plain_head else 1
        return OnePerLine(loader.cfg, loader.ranks, size, loader.traits, annotate=loader.annotate).batches(sampler)

    def gradients(self, job: Job, model: nn.Module, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
        cfg, ranks, total = job.cfg, job.ranks, self.clipper.sum.zero_()
        # Each number gets its noise once, from one rank, so that the ranks share the work of drawing it.
        chunks = total.tensor_split(ranks.size)[ranks.rank].split(NOISE_CHUNK)
        # The host draws while the GPU computes. The GPU's own generator takes only 64 bits of a seed.
        noises = self.drawers.map(draw_noise, map(len, chunks))
        loss = torch.zeros((), device=ranks.device)
        for micro in batch.on(ranks.device, ranks.peers.stop):
            loss += self.clipper.add(micro)
        for chunk, noise in zip(chunks, noises, strict=True):
            chunk.add_(noise.to(ranks.device), alpha=self.noise * cfg.per_example_clip)
        if ranks.size > 1:
            with self.sending:
                dist.all_reduce(total, group=ranks.gradients)
        total /= cfg.batch_size  # the expected size: the number drawn would give the draw away
        for p, grad in zip(self.clipper.params, self.clipper.sums, strict=True):
            p.grad = grad
        return loss / max(1, batch.targets)

    def enter(self, step: int) -> None:
        """Enter the steps up to this one in the ledger, before anything is logged, saved or sent."""
        if self.ledger and step > self.entered:
            self.ledger.enter(step - self.entered)
        self.entered = step

    def after_step(self, outcome: Outcome) -> Outcome | None:
        self.enter(outcome.step)
        return self.plain.after_step(outcome)

    def export(self, job: Job, model: LanguageModel, step: int) -> None:
        if self.ledger and step > self.first_step:  # a kill must not leave the old epsilon beside the new weights
            (job.cfg.folder / "summary.json").unlink(missing_ok=True)
        self.plain.export(job, model, step)
        if self.ledger:
            console.row("privacy", "epsilon {epsilon:.3f} spent, at delta {delta:g}".format(**self.ledger.facts()))

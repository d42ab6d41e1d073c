"""--federated: local steps in which each worker is a client that reads only its own data (FedAvg).

Changes to the weights, counts and losses cross the network. In a private run only the noised changes and
the public numbers of documents do. A client keeps its optimizer from round to round, since a fresh one in
every round trains a much worse model. That state may not leave the client, so it is in no checkpoint.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
import console
import run_folder
from data import Batch, Loader
from errors import Stopped, UserError
from job import Job
from strategy import NamedTensors, Outcome, Strategy
from techniques.local_steps import Round, Worker, as_a_worker_sees


def apply(plain: Strategy, job: Job) -> Strategy:
    own = as_a_worker_sees(job)
    if job.cfg.private:
        from techniques import privacy

        plain = privacy.apply(plain, own)
    client = Client(plain, job, own)
    return replace(
        client.strategy(),
        val_loss=client.val_loss,
        export=client.export,
        facts=lambda: client.budgets | client.val_losses,
    )


class Client(Worker):
    def __init__(self, plain: Strategy, job: Job, own: Job) -> None:
        super().__init__(plain, job, own)
        cfg = self.cfg
        self.val_losses: dict[str, float] = {}
        self.share_budgets()
        if cfg.val_fraction != 0 and not len(job.val):
            raise UserError(f"client {self.number} has no validation document; raise --val-fraction, or make it 0")
        # A count of targets depends on the private text. A count of documents is public.
        sizes = self.all.peers.gather(len(job.train) if cfg.private else int(job.train.targets.sum()))
        self.size, listed = sizes[self.all.rank], " + ".join(f"{sizes[team[0]]:,}" for team in self.teams)
        console.row("clients", f"weighted by their {'documents' if cfg.private else 'targets'}: {listed}")
        # Rank 0 looks after client 0's folder. One that is going on is never overwritten: its ledger must last.
        self.keeps_folder = own.ranks.rank == 0 and self.number > 0 and not (cfg.dry_run or cfg.eval_only)
        self.overwrites = cfg.overwrite and not job.saved
        taken = checkpoint.listed(cfg.folder) or (not job.saved and (cfg.folder / "model").exists())
        if self.keeps_folder and taken and not self.overwrites:
            raise UserError(f"client {self.number}'s --out holds another run; choose another, or all add --overwrite")

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        if self.keeps_folder:
            run_folder.make_ready(replace(self.cfg, overwrite=self.overwrites), done)
        return self.plain.batches(self.job, replace(loader, ranks=self.job.ranks), done)

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
        """Not even client 0's optimizer, which a resume would send to the others."""
        return ((key, value) for key, value in super().state(model, optimizer) if not key.startswith("optimizer/"))

    def workers_own_state(self) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def load_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, tensors: NamedTensors) -> None:
        super().load_state(model, optimizer, tensors)
        console.row("reset", "the clients' optimizers start afresh: their state is never sent or saved")

    def announce_reset(self, workers: int) -> None:
        console.row("changed", f"the number of clients from {workers} to {len(self.teams)}")

    def report(self, member: int) -> Round:
        mine = super().report(member)
        sound = mine.skipped < len(self.steps) and all(p.isfinite().all() for p in self.params.values())
        return mine._replace(weight=self.size * sound)

    def meet(self, mine: Round) -> list[Round]:
        if not self.cfg.private:
            return super().meet(mine)
        ranks = super().meet(Round(weight=mine.weight, save=mine.save))
        for member, rank in enumerate(self.team):  # its losses, counts and times stay with the client
            ranks[rank] = self.report(member)._replace(save=ranks[rank].save)
        return ranks

    def warn(self, workers: list[Round]) -> None:
        super().warn(workers)
        for number, client in enumerate(workers):
            if not client.weight:
                console.warn(f"the update of client {number} is not finite, so this round leaves it out")

    def outer_step(self, weight: float) -> bool:
        self.plain.after_step(self.latest)  # a private client's ledger, before its update leaves
        if not weight:
            self.go_back()  # what spoiled its update may be in its optimizer too
        return super().outer_step(weight)

    def after_step(self, outcome: Outcome) -> Outcome | None:
        self.latest = outcome
        done, own = super().after_step(outcome), slice(self.team[0], self.team[-1] + 1)
        return done and replace(done, tokens=done.tokens[own], computing=done.computing[own])  # for its own shares

    def val_loss(self, job: Job, model: nn.Module, loader: Loader) -> float:
        mine = 0.0
        with suppress(Stopped):  # raised again below, on every client
            mine = self.plain.val_loss(self.job, model, replace(loader, ranks=self.job.ranks))
        told = self.all.peers.gather(None if self.cfg.private else [mine, int(job.val.targets.sum())])
        self.all.exchange([])
        if self.cfg.private:
            self.share_budgets()
            return mine
        clients = [told[team[0]] for team in self.teams]
        self.val_losses = {f"val_loss_client_{number}": loss for number, (loss, _) in enumerate(clients)}
        console.row("clients", f"validation losses {', '.join(f'{loss:.4f}' for loss, _ in clients)}")
        return float(sum(loss * count for loss, count in clients) / sum(count for _, count in clients))

    def export(self, job: Job, model: Any, step: int) -> None:
        self.plain.export(self.job, model, step)  # each client's first rank writes it
        self.share_budgets()
        if self.budgets:
            spent = [f"{self.budgets[f'epsilon_client_{number}']:.3f}" for number in range(len(self.teams))]
            console.row("clients", f"epsilon spent: {', '.join(spent)}")

    def share_budgets(self) -> None:
        """They follow from public numbers. The shared model is as private as its least private client."""
        told = self.all.peers.gather(self.plain.facts())
        clients = [told[team[0]] for team in self.teams if told[team[0]]]
        self.budgets = {f"epsilon_client_{number}": facts["epsilon"] for number, facts in enumerate(clients)}
        if clients:
            self.budgets |= max(clients, key=itemgetter("epsilon")) | {"delta": max(map(itemgetter("delta"), clients))}

"""--federated: local steps in which each worker is a client that reads only its own data (FedAvg).

Changes to the weights, counts and losses cross the network. In a private run only the noised changes and
the public numbers of documents do. A client keeps its optimizer from round to round, since a fresh one in
every round trains a much worse model. That state may not leave the client, so it is saved in its own folder.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
from checkpoint import Saved
from config import Config
from control import Ranks
from data import Batch, Loader
from errors import Stopped, UserError, import_extra
from job import Job
from model import LanguageModel
from planning.records import MemoryBudget, ModelProfile
from running import run_folder
from strategy import NamedTensors, Outcome, Strategy
from system import console, launcher
from system.launcher import Mark
from system.shares import Shares
from technique import Plain
from techniques import local_steps, privacy
from techniques.local_steps import Round, Worker, as_a_worker_sees
from techniques.sums import InBf16

LEAST_TO_HIDE = 3  # of two updates, each client could take its own from the sum
FIRST_TO_MASK = 4  # runs that began under this version of the token rules, or later, mask by default


class Technique(local_steps.Technique):
    own_data, momentum = True, 0.0

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.inner = privacy.Technique(cfg) if cfg.private else Plain(cfg)  # how one client trains
        self.secret_data, self.recomputes = self.inner.secret_data, self.inner.recomputes
        self.replaces, self.lets_blocks_stream = self.inner.replaces, self.inner.lets_blocks_stream
        self.masks = cfg.secure_sum  # until check() has counted the clients

    def check(self, ranks: Ranks) -> None:
        self.inner.check(ranks)
        cfg = self.cfg
        if not (cfg.secure_sum or self.masks_by_default()):
            return
        clients = ranks.size if launcher.one_pc() else len(set(ranks.peers.gather(ranks.peers.node)))
        self.masks = clients >= LEAST_TO_HIDE and cfg.outer_bits == 16
        if self.masks:
            import_extra("cryptography", "secure aggregation between the clients")
        elif cfg.secure_sum or not cfg.private:  # the noise of a private run protects each update by itself
            raise UserError(self.why_not_masked(clients))

    def masks_by_default(self) -> bool:
        """Secure aggregation is the default between PCs, unless an earlier release began the run without it."""
        state = self.saved.state if self.saved and not launcher.has_code() else None  # PC 0 could claim anything
        began_without = (
            state and state["reading"]["version"] < FIRST_TO_MASK and not state["settings"].get("secure_sum")
        )
        return not (launcher.one_pc() or self.cfg.no_secure_sum or self.cfg.eval_only or began_without)

    def why_not_masked(self, clients: int) -> str:
        other = "add --epsilon 8, or add --no-secure-sum if the clients may read each other's text"
        if self.cfg.outer_bits != 16:
            return f"--outer-bits rules out secure aggregation, and an update gives its text away; drop it, {other}"
        launcher.mark(Mark.TOO_FEW)
        return (
            f"secure aggregation needs {LEAST_TO_HIDE} clients or more, not {clients}, or the sum gives a client's "
            f"update away; add clients, {'or drop --secure-sum' if self.cfg.secure_sum else other}"
        )

    def with_defaults(self) -> Config:
        """Save after every round, since any client may leave at any time."""
        every = self.cfg.save_every or self.cfg.local_steps
        return replace(super().with_defaults(), save_every=every, secure_sum=self.masks)

    def for_other_ranks(self, saved: Saved) -> Saved:
        """Take out of the checkpoint's facts all that names or identifies client 0's data."""
        telling = ("data", "val_data", "text_field", "encoding", "chat_template", "out", "resume", "prompts")
        settings = saved.state["settings"] | dict.fromkeys(telling)
        if not launcher.one_pc():  # on one PC, --eval-only takes it from the run
            settings["speaker"] = []
        identity = {name: saved.state["identity"][name] for name in ("model", "tokenizer")}
        hidden = {"tokenizer": None, "tokens": 0, "metrics": None, "chat": None}
        return Saved("client 0's checkpoint", saved.state | {"settings": settings, "identity": identity} | hidden)

    def changes_since(self, settings: dict[str, Any]) -> list[str]:
        return self.inner.changes_since(settings)

    def shares(self, ranks: Ranks, workers: list[list[int]]) -> Shares:
        """How a batch is divided between the ranks of one client."""
        return Shares(self.cfg.shares, next(len(team) for team in workers if ranks.rank in team), self.cfg.batch_size)

    def most_rows(self, ranks: Ranks) -> int:
        return self.inner.most_rows(ranks)

    def rows_asked(self) -> int | None:
        return self.inner.rows_asked()

    def memory(
        self, profile: ModelProfile, rows: int, budget: MemoryBudget, parts: dict[str, float]
    ) -> dict[str, float]:
        alone = replace(budget, ranks=1)  # a client may be a single rank
        return super().memory(profile, rows, budget, parts) | self.inner.memory(profile, rows, alone, parts)

    def host_memory(self, profile: ModelProfile, ranks: int) -> int:
        return super().host_memory(profile, ranks) + self.inner.host_memory(profile, 1)

    def saved_state(self, profile: ModelProfile, workers: int) -> int:
        return 4 * profile.trainable + profile.optimizer_bytes + local_steps.carried(self.cfg, profile)


def apply(plain: Strategy, job: Job) -> Strategy:
    own = as_a_worker_sees(job)
    private = privacy.Private(plain, own) if job.cfg.private and not job.cfg.eval_only else None
    client = Client(private.strategy() if private else plain, job, own, private)
    return replace(
        client.strategy(),
        val_loss=client.val_loss,
        save=client.save,
        export=client.export,
        facts=lambda: plain.facts() | client.budgets | client.val_losses,
    )


class Client(Worker):
    def __init__(self, plain: Strategy, job: Job, own: Job, private: privacy.Private | None) -> None:
        super().__init__(plain, job, own)
        cfg, self.private, self.name = self.cfg, private, self.names[self.number]
        self.val_losses: dict[str, float] = {}
        # The rounds that were once added up with another set of clients. Two such sums differ by a client's update.
        self.summed_before: set[int] = set()
        self.share_budgets()
        if cfg.val_fraction != 0 and not len(job.val):
            raise UserError(f"client {self.name} has no validation document; raise --val-fraction, or make it 0")
        # A count of targets depends on the private text. A count of documents is public.
        sizes = self.all.peers.gather(len(job.train) if cfg.private else int(job.train.targets.sum()))
        self.size, listed = sizes[self.all.rank], " + ".join(f"{sizes[team[0]]:,}" for team in self.teams)
        console.row("clients", f"weighted by their {'documents' if cfg.private else 'targets'}: {listed}")
        # Rank 0 looks after client 0's folder. A resumed run never overwrites a client's, whose ledger must last.
        self.keeps_folder = own.ranks.rank == 0 and self.number > 0 and not (cfg.dry_run or cfg.eval_only)
        self.overwrites = cfg.overwrite and not job.saved
        taken = checkpoint.listed(cfg.folder) or (not job.saved and (cfg.folder / "model").exists())
        if self.keeps_folder and taken and not self.overwrites:
            other = "" if launcher.has_code() else ", or all add --overwrite"  # which --join refuses
            raise UserError(f"client {self.name}'s --out holds another run; choose another{other}")

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        if self.keeps_folder:
            run_folder.make_ready(self.cfg, done, may_delete=self.overwrites)
        self.forget_after(done)
        return self.plain.batches(self.job, replace(loader, ranks=self.job.ranks), done)

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
        """The shared state. It leaves out even client 0's optimizer, which a resume would send to the others."""
        return ((key, value) for key, value in super().state(model, optimizer) if not key.startswith("optimizer/"))

    def save(self, job: Job, facts: dict[str, Any], tensors: NamedTensors) -> None:
        """Save with the list of all clients so far, which tells a new client from one that has lost its ledger."""
        earlier = job.saved.state.get("clients") if job.saved else self.names
        self.plain.save(job, facts | {"clients": earlier and sorted({*earlier, *self.names})}, tensors)

    def way_to_add(self, sizes: list[int]) -> InBf16:
        if not self.cfg.secure_sum:
            if not launcher.one_pc():
                console.row("updates", f"not masked{', but noised' if self.cfg.private else ', so they can be read'}")
            return super().way_to_add(sizes)
        from techniques.secure_aggregation import Masked

        assert self.own_files
        self.summed_before.update(*self.all.peers.gather(self.own_files.summed_with_others(self.names)))
        return Masked(self.link, sizes, self.all.peers.gather)

    def announce_newcomers(self, names: list[int]) -> None:
        if self.cfg.secure_sum and self.own_files and names:  # the same number, but another PC or other data
            self.summed_before.update(*self.all.peers.gather(list(self.own_files.sums().values())))
        for name in names:
            console.row("reset", f"client {name} has no optimizer state of that step and this data, and starts afresh")

    def announce_reset(self, workers: int) -> None:
        console.row("changed", f"the number of clients from {workers} to {len(self.teams)}")

    def report(self, member: int) -> Round:
        mine = super().report(member)
        sound = mine.skipped < len(self.steps) and all(p.isfinite().all() for p in self.params.values())
        return mine._replace(weight=self.size if sound else 0)

    def meet(self, mine: Round) -> list[Round]:
        if self.cfg.private:  # its losses and counts are not sent, so it fills them in for its own ranks
            ranks = super().meet(Round(weight=mine.weight, save=mine.save))
            for member, rank in enumerate(self.team):
                ranks[rank] = self.report(member)._replace(save=ranks[rank].save)
        else:
            ranks = super().meet(mine)
        self.sound = sum(ranks[team[0]].weight > 0 for team in self.teams)
        return ranks

    def warn(self, workers: list[Round]) -> None:
        super().warn(workers)
        for number, client in enumerate(workers):
            if not client.weight:
                console.warn(f"the update of client {self.names[number]} is not finite, so this round leaves it out")

    def outer_step(self, weight: float) -> bool:
        if self.private:
            self.private.enter(self.latest.step)  # in its ledger, before its update leaves
        if self.cfg.secure_sum and self.sound < LEAST_TO_HIDE:
            console.warn("too few updates are left to hide each other, so this round is dropped")
            return False
        if self.latest.step in self.summed_before:
            console.row("dropped", f"the round to step {self.latest.step}: it was once added up with other clients")
            self.go_back()
            return True
        if self.cfg.secure_sum and self.own_files and self.link.leads:
            self.own_files.note_a_sum(self.latest.step, self.names)
        if not weight:
            self.go_back()  # what spoiled its update may be in its optimizer too
        return super().outer_step(weight)

    def after_step(self, outcome: Outcome) -> Outcome | None:
        self.latest = outcome
        done, own = super().after_step(outcome), slice(self.team[0], self.team[-1] + 1)
        return done and replace(done, tokens=done.tokens[own], computing=done.computing[own])  # for its own shares

    def val_loss(self, job: Job, model: LanguageModel, loader: Loader) -> float:
        mine = 0.0
        with suppress(Stopped):  # raised again below, on every client
            mine = self.plain.val_loss(self.job, model, replace(loader, ranks=self.job.ranks))
        told = self.all.peers.gather(None if self.cfg.private else [mine, int(job.val.targets.sum())])
        self.all.exchange([])
        if self.cfg.private:
            self.share_budgets()
            return mine
        clients = [told[team[0]] for team in self.teams]
        self.val_losses = {f"val_loss_client_{name}": loss for name, (loss, _) in zip(self.names, clients, strict=True)}
        console.row("clients", f"validation losses {', '.join(f'{loss:.4f}' for loss, _ in clients)}")
        return float(sum(loss * count for loss, count in clients) / sum(count for _, count in clients))

    def export(self, job: Job, model: LanguageModel, step: int) -> None:
        self.plain.export(self.job, model, step)  # each client's first rank writes it
        self.share_budgets()
        if self.budgets:
            spent = [f"{self.budgets[f'epsilon_client_{name}']:.3f}" for name in self.names]
            console.row("clients", f"epsilon spent: {', '.join(spent)}")

    def share_budgets(self) -> None:
        """Exchange the epsilons, which are public. The model is as private as its least private client."""
        ledger = self.private.ledger if self.private else None
        told = self.all.peers.gather(ledger.facts() if ledger else {})
        clients = [told[team[0]] for team in self.teams if told[team[0]]]
        self.budgets = {
            f"epsilon_client_{name}": facts["epsilon"] for name, facts in zip(self.names, clients, strict=False)
        }
        if clients:
            self.budgets |= max(clients, key=itemgetter("epsilon")) | {"delta": max(map(itemgetter("delta"), clients))}

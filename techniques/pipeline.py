"""--pipeline S: each rank holds a run of layers, and micro-batches flow through them on torch's 1F1B schedule.

With more ranks than stages the pipeline is replicated. The copies of one stage are neighbouring ranks,
so that between two PCs it is the hidden states that travel, not the gradients of all the weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from config import Config
from control import Ranks
from data import Batch, Loader, MicroBatch, collate
from errors import UserError
from job import Job
from model import LanguageModel
from modeling import host_embedding, lora, speedups, streaming
from modeling.parts import placeholder
from planning.peak_memory import hidden_bytes
from planning.records import MemoryBudget, ModelProfile, RankPlan
from strategy import NamedTensors, Outcome, Strategy
from system import hardware
from system.console import plural, row
from system.shares import Shares
from technique import Offer, ring
from techniques import split, stages
from techniques.timing import Spans, waited

MICRO_BATCHES_A_STAGE = 4  # a pipeline idles while it fills and drains: with this many, under a fifth of the time


class Technique(split.Technique):
    fills_by_tokens = False  # it wants many micro-batches more than full ones
    sharer, waiting_advice = "replica", "try a larger --batch-size"
    replaces = (*split.Technique.replaces, "gradients")

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.stages = cfg.pipeline or 1
        self.cuts_by_speed = not cfg.pipeline_layers and cfg.shares != "equal"

    @staticmethod
    def savings(profile: ModelProfile, budgets: list[MemoryBudget]) -> list[Offer]:
        counts = [count for count in range(min(len(budgets), profile.layers), 1, -1) if len(budgets) % count == 0]
        return [(2, f"--pipeline {count}", {"pipeline": count}) for count in counts]

    def flags(self) -> list[str]:
        return [f"--pipeline {self.stages}"]

    def layers_asked(self) -> list[int]:
        return list(self.cfg.pipeline_layers)

    def check(self, ranks: Ranks) -> None:
        if ranks.size % self.stages:
            raise UserError(
                f"--pipeline {self.stages} needs a multiple of {self.stages} ranks, not {ranks.size}; "
                "change it or --nproc-per-node"
            )

    def check_model(self, profile: ModelProfile) -> None:
        cfg, layers = self.cfg, profile.layers
        if cfg.pipeline_layers and (asked := sum(cfg.pipeline_layers)) != layers:
            raise UserError(f"--pipeline-layers adds up to {asked}; make it the model's {layers} layers")
        if (cfg.pipeline or 0) > layers:
            raise UserError(f"{cfg.model} has {layers} layers, too few for --pipeline {cfg.pipeline}; lower it")

    def shares(self, ranks: Ranks, workers: list[list[int]]) -> Shares:
        return Shares(self.cfg.shares, ranks.size // self.stages, self.cfg.batch_size)

    def teams(self, profile: ModelProfile, ranks: Ranks, workers: list[list[int]]) -> list[list[int]]:
        grid = rank_grid(ranks, self.stages)
        copies = grid if ranks.size > self.stages else []
        tied = chains([grid[0], grid[-1]]) if profile.tied and not self.cfg.lora else []
        return [*chains(grid), *copies, *tied]

    def open_groups(self, profile: ModelProfile, ranks: Ranks, workers: list[list[int]]) -> None:
        """NCCL also takes buffers for each pair of neighbours, and again when their sends are batched."""
        super().open_groups(profile, ranks, workers)
        if dist.get_backend(ranks.gradients) != "nccl":
            return
        chain = next(team for team in chains(rank_grid(ranks, self.stages)) if ranks.rank in team)
        group, (mine, theirs) = self.subgroup(ranks, chain), torch.zeros(2, 1, device=ranks.device)
        batch = []
        for pair in (pair for pair in pairwise(chain) if ranks.rank in pair):
            other, calls = sum(pair) - ranks.rank, [(dist.isend, mine), (dist.irecv, theirs)]
            for call, tensor in calls if ranks.rank == pair[0] else reversed(calls):
                cast(dist.Work, call(tensor, other, group)).wait()
                batch.append(dist.P2POp(call, tensor, other, group))
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    def most_rows(self, ranks: Ranks) -> int:
        return self.cfg.batch_size // (ranks.size * MICRO_BATCHES_A_STAGE)

    def memory(
        self, profile: ModelProfile, rows: int, budget: MemoryBudget, parts: dict[str, float]
    ) -> dict[str, float]:
        """The memory for the hidden states that a step sends between stages, and for their gradients."""
        rows = math.ceil(self.cfg.batch_size * profile.replies * self.stages / budget.ranks)
        return {"messages": 2 * hidden_bytes(self.cfg, profile) * rows * profile.length * profile.width}

    def traffic(self, profile: ModelProfile, ranks: Ranks, workers: int, micro: int, length: float) -> float:
        cfg, replicas = self.cfg, ranks.size // self.stages
        tokens = cfg.batch_size * profile.replies * length
        hidden = 2 * (self.stages - 1) * tokens * profile.width * hidden_bytes(cfg, profile)
        tied = profile.trained_bytes * profile.vocab * profile.width if profile.tied and not cfg.lora else 0
        gradients = profile.trained_bytes * profile.trainable + tied
        return hidden / ranks.size + (2 * tied + ring(replicas, gradients)) / self.stages

    def show(self, plans: list[RankPlan], shares: Shares) -> None:
        layers = " + ".join(map(str, plans[0].layers))
        row("pipeline", f"layers by stage {layers}; {plural(len(shares.weights), 'replica')}")


def rank_grid(ranks: Ranks, stages: int) -> list[list[int]]:
    """Lay the ranks out with a row for each stage and a column for each replica."""
    replicas = ranks.size // stages
    return [list(range(first, first + replicas)) for first in range(0, ranks.size, replicas)]


def chains(rows: list[list[int]]) -> list[list[int]]:
    """List each replica's ranks in these rows of the grid."""
    return [list(column) for column in zip(*rows, strict=True)]


def apply(plain: Strategy, job: Job) -> Strategy:
    pipe = Pipeline(plain, job)
    return replace(
        plain,
        build=pipe.build,
        batches=pipe.batches,
        wrap=lambda job, model: model,
        gradients=pipe.gradients,
        clip=pipe.clip,
        agree=pipe.agree,
        after_step=pipe.after_step,
        val_loss=pipe.val_loss,
        forward=pipe.infer,
        across_stages=pipe.maximum,
        state=pipe.state,
        load_state=pipe.load_state,
    )


class Call(nn.Module):
    """Wraps a function as a module, which is what torch's PipelineStage takes."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class Pipeline:
    def __init__(self, plain: Strategy, job: Job) -> None:
        self.plain, self.job, self.ranks, self.busy = plain, job, job.ranks, Spans(job.ranks)
        self.stages, self.replicas = len(job.layers), job.ranks.size // len(job.layers)
        self.number, self.replica = divmod(job.ranks.rank, self.replicas)
        self.first, self.last = self.number == 0, self.number == self.stages - 1
        self.grid = rank_grid(job.ranks, self.stages)
        self.chain = self.group(range(self.stages))
        self.copies = None  # the group of this stage's replicas, if it has any
        if self.replicas > 1:
            self.copies = [job.technique.subgroup(job.ranks, row) for row in self.grid][self.number]
        # gloo sends from one rank to another only what is in host memory.
        self.wire = job.ranks.device if dist.get_backend(job.ranks.gradients) == "nccl" else torch.device("cpu")
        self.schedule = lru_cache(1)(self.make_schedule)

    def group(self, numbers: Sequence[int]) -> dist.ProcessGroup:
        """Give the process group of these stages of this replica. Every rank must make all the replicas' groups."""
        teams = chains([self.grid[number] for number in numbers])
        return [self.job.technique.subgroup(self.ranks, team) for team in teams][self.replica]

    def build(self, job: Job) -> LanguageModel:
        device, source = self.ranks.device, split.Source(job)
        self.cut = stages.Cut(**self.ranks.peers.from_rank_0(lambda: self.survey(source)))
        lm, span = source.lm, stages.spans(job.layers)[self.number]
        names = dict(lm.named_parameters())
        held = [self.held_by(number, source) for number in range(self.stages)]
        holders = {name: [n for n in range(self.stages) if p in held[n]] for name, p in names.items()}
        tied = {name: tuple(numbers) for name, numbers in holders.items() if numbers[1:] and names[name].requires_grad}
        own = {name for name, numbers in holders.items() if self.number in numbers}
        for p in set(names.values()) - held[self.number]:
            p.requires_grad_(False).data = placeholder(p, device)
        for layer in lora.row_layers(lm):
            if layer.base_layer.weight not in held[self.number]:
                layer.enable_adapters(False)  # or it would make a whole table out of the placeholder
        if source.base and job.derived.embedding_on_host and self.first:
            host_embedding.load(lm, source.base, device)
        source.fill(list(lm.buffers()))
        streamed = streaming.load(lm, source.base, device, span) if source.base else set()
        source.fill(list(lm.parameters()), (held[self.number] - streamed).__contains__)
        source.close()
        self.model = LanguageModel(lm, source.traits)
        speedups.equip(self.model, job.cfg, device, job.dtype, job.derived, span)
        self.stage = stages.Stage(lm, span, self.cut.extras)

        # A tied weight has a copy on each stage that uses it. Its gradient is their sum, and counts once.
        groups = {numbers: self.group(numbers) for numbers in sorted(set(tied.values()))}
        self.tied = [(lm.get_parameter(name), groups[numbers]) for name, numbers in tied.items() if name in own]
        self.foreign = {f"lm.{name}" for name in names if name not in own}
        self.counted = {f"lm.{name}" for name in own if holders[name][0] == self.number and self.replica == 0}
        return self.model

    def survey(self, source: split.Source) -> dict[str, Any]:
        with source.with_probe_weights(source.dtype) as lm:
            return vars(stages.survey(self.job.cfg.model, lm, self.job.layers))

    def held_by(self, number: int, source: split.Source) -> set[Tensor]:
        """A stage's parameters, with the adapters on them."""
        held: set[Tensor] = {source.originals[name] for name in self.cut.weights[number]}
        adapted = [module for module in source.lm.modules() if hasattr(module, "adapter_layer_names")]
        own = [module for module in adapted if not held.isdisjoint(module.parameters())]
        return held.union(*(module.parameters() for module in own))

    def replica_loader(self, loader: Loader) -> Loader:
        """Gradients are added over the replicas, not averaged, so each weighs its rows as a lone rank would."""
        return replace(loader, ranks=replace(self.ranks, rank=self.replica, size=1))

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        loader = self.replica_loader(loader)
        return self.plain.batches(replace(job, ranks=loader.ranks), loader, done)

    def message(self, tokens: int) -> Tensor:
        return torch.empty(tokens, *self.cut.shape, dtype=getattr(torch, self.cut.dtype), device=self.wire)

    def compute(self, micro: MicroBatch, message: Tensor, scale: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """This stage's part of a micro-batch: the hidden state of each token, or on the last stage the loss."""
        received = None
        if not self.first:
            received = message[: micro.inputs.numel()].to(self.ranks.device).unflatten(0, micro.inputs.shape)
        output = self.stage.run(lambda: self.model(micro, scale), received)
        return output if self.last else output.flatten(0, 1).to(self.wire, getattr(torch, self.cut.dtype))

    def forward(self, message: Tensor) -> Tensor:
        with hardware.autocast(self.ranks.device, self.job.dtype):
            output = self.compute(next(self.pending).to(self.ranks.device), message, self.scaler.scale)
        if self.last:
            self.loss += output.detach()
            return self.scaler.scale(output).reshape(1)
        return F.pad(output, (0, 0) * len(self.cut.shape) + (0, self.capacity - len(output)))

    def make_schedule(self, count: int, capacity: int) -> Schedule1F1B:
        """torch fixes the number and the size of a schedule's messages, so another shape needs another one."""
        busy, hidden = self.busy, self.message(capacity).requires_grad_()

        class TimedStage(PipelineStage):
            def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
                with busy:
                    return super().forward_one_chunk(*args, **kwargs)

            def backward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
                with busy:
                    return super().backward_one_chunk(*args, **kwargs)

        examples = torch.zeros(1) if self.first else hidden, torch.zeros(1, requires_grad=True) if self.last else hidden
        stage = TimedStage(Call(self.forward), self.number, self.stages, self.wire, *examples, group=self.chain)
        return Schedule1F1B(stage, count, loss_fn=lambda loss, target: loss.sum(), scale_grads=False)

    def gradients(self, job: Job, model: nn.Module, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
        # Every stage has the rows, so the schedule's own inputs and targets are only placeholders.
        micros = batch.micros + [collate([])] * (self.stages - len(batch.micros))  # 1F1B needs one for each stage
        self.capacity = 64 * math.ceil(max(micro.inputs.numel() for micro in micros) / 64)
        self.pending, self.scaler = iter(micros), scaler
        self.loss = scaler.scale(torch.zeros((), device=self.ranks.device))  # a scaler starts at its first use
        nothing = torch.zeros(len(micros))
        schedule = self.schedule(len(micros), self.capacity)
        inputs = [nothing] if self.first else []
        schedule.step(*inputs, target=nothing if self.last else None, return_outputs=False)

        for p, group in self.tied:
            dist.all_reduce(p.grad, group=group)
        if self.replicas > 1:
            grads = [p.grad for p in model.parameters() if p.grad is not None]
            for work in [dist.all_reduce(grad, group=self.copies, async_op=True) for grad in grads]:
                work.wait()
        split.share_overflow(model, scaler, self.ranks)
        return self.loss

    def clip(self, cfg: Config, model: nn.Module) -> Tensor:
        return split.clip(cfg, model, (p for name, p in model.named_parameters() if name in self.counted), self.ranks)

    def agree(self, ranks: Ranks, mine: Outcome) -> Outcome:
        return self.plain.agree(ranks, waited(mine, mine.computing[0] - self.busy.take()))

    def after_step(self, outcome: Outcome) -> Outcome | None:
        """Shares are by replica, and a replica is as fast as its slowest stage."""
        computing = [max(outcome.computing[replica :: self.replicas]) for replica in range(self.replicas)]
        return self.plain.after_step(replace(outcome, tokens=outcome.tokens[: self.replicas], computing=computing))

    def infer(self, job: Job, model: nn.Module, micro: MicroBatch) -> Tensor | float:
        """One micro-batch through the stages, without gradients. The last stage gets its loss."""
        message = self.message(micro.inputs.numel())
        if not self.first:
            dist.recv(message, self.ranks.rank - self.replicas, self.chain)
        output = self.compute(micro, message)
        if self.last:
            return output
        dist.send(output.contiguous(), self.ranks.rank + self.replicas, self.chain)
        return 0.0

    def maximum(self, numbers: Tensor) -> Tensor:
        dist.all_reduce(numbers, dist.ReduceOp.MAX, self.chain)
        return numbers

    def val_loss(self, job: Job, model: nn.Module, loader: Loader) -> float:
        micros = self.replica_loader(loader).validation(job.val, job.shares)
        return split.val_loss(job, model, micros, partial(self.infer, job, model))

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> NamedTensors:
        everything = self.plain.state(model, optimizer)
        return split.collect((item for item in everything if item[0].split("/")[1] in self.counted), self.ranks)

    def load_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, tensors: NamedTensors) -> None:
        own = (item for item in tensors if self.foreign.isdisjoint(item[0].split("/")))
        self.plain.load_state(model, optimizer, own)

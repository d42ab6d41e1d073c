"""--shard: every rank still computes the whole model on its own rows, but keeps only a part of it.

optimizer   ZeroRedundancyOptimizer. A rank updates its share of the weights and sends them to the rest.
model       FSDP2. A rank keeps a slice of every weight, and gathers a block only while computing it.
"""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from config import Config
from control import Ranks
from data import Batch, Loader, MicroBatch, StepSampler, collate
from errors import UserError
from job import Job
from model import LanguageModel
from modeling import building, four_bits, speedups
from modeling.parts import blocks, placeholder, placeholder_copy
from optimizers.lean import LeanAdamW
from planning.peak_memory import pinned, saved_by_packing
from planning.records import MemoryBudget, ModelProfile
from strategy import NamedTensors, Outcome, Strategy
from system import hardware, memory
from system.shares import Shares
from technique import Offer, Plain, ring
from techniques import split
from techniques.timing import Spans, waited


class Technique(Plain):
    whole_state = False

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        if cfg.shard == "model":
            self.whole_model = self.all_reduces_each_step = self.keeps_weight_copies = self.keeps_freed_memory = False
            self.lets_embedding_stay_on_host = self.lets_blocks_stream = False  # FSDP decides where every weight is
            self.hidden_traffic = 0.5  # the next block is gathered ahead, but over the same lanes as all else
            self.follows_speeds, self.assumes = False, ("optimizer",)  # a user's own may need whole matrices
            self.replaces, self.waiting_advice = split.Technique.replaces, "try --pipeline, which sends far less"
            if cfg.quantize and torch.__version__ < "2.12":  # its FSDP casts uint8 parameters to 16 bits
                raise UserError(
                    f"torch {torch.__version__} cannot shard 4-bit weights; install 2.12 or later, or use --pipeline"
                )

    @staticmethod
    def savings(profile: ModelProfile, budgets: list[MemoryBudget]) -> list[Offer]:
        offers: list[Offer] = []
        if len(budgets) > 1:
            offers += [(1, "--shard optimizer", {"shard": "optimizer"}), (3, "--shard model", {"shard": "model"})]
        if budgets[0].kind == "cuda":
            offers.append((4, "--shard model --offload", {"shard": "model", "offload": True}))
        return offers

    def flags(self) -> list[str]:
        return [f"--shard {self.cfg.shard}", *["--offload"] * self.cfg.offload]

    def check(self, ranks: Ranks) -> None:
        if ranks.device.type == "mps":
            raise UserError("--shard does not run on Apple's GPU, whose memory is the host's anyway; drop it")

    def shares(self, ranks: Ranks, workers: list[list[int]]) -> Shares:
        """Ranks of a sharded model wait for each other at every block, so a rank's own speed cannot be measured."""
        setting = "equal" if not self.whole_model and self.cfg.shares == "auto" else self.cfg.shares
        return Shares(setting, ranks.size, self.cfg.batch_size)

    def memory(
        self, profile: ModelProfile, rows: int, budget: MemoryBudget, parts: dict[str, float]
    ) -> dict[str, float]:
        if self.whole_model:  # ZeRO deals out whole tensors, so a rank's part may be the largest one's state
            largest = profile.optimizer_bytes / profile.trainable * max(n * m for n, m in profile.shapes)
            return {"optimizer": min(parts["optimizer"], max(parts["optimizer"] / budget.ranks, largest))}
        on_device = 0 if self.cfg.offload and budget.kind != "cpu" else 1 / budget.ranks
        # The embedding and the head stay gathered, beside a block and the next; each passes through a buffer.
        block = (profile.parameters - profile.outside) / profile.layers
        frozen_outside = profile.frozen_bytes * profile.outside
        frozen_block = profile.frozen_bytes * block - saved_by_packing(self.cfg, profile) / profile.layers
        if not self.cfg.lora:
            gathered = 8 * (profile.outside + 2 * block)
        elif budget.ranks > 1:
            gathered = 2 * (frozen_outside + 2 * frozen_block)
        else:  # no next block and no buffer, but for a tensor on its way from the host
            arriving = 0 if on_device else max(0, profile.frozen_bytes * profile.largest - parts["activations"])
            gathered = frozen_outside + frozen_block + arriving
        slices = {name: on_device * parts[name] for name in ("weights", "gradients", "optimizer")}
        return slices | {"gathered": gathered}

    def host_memory(self, profile: ModelProfile, ranks: int) -> int:
        return offloaded(self.cfg, profile, ranks)

    def copied_from_host(self, profile: ModelProfile, ranks: int, micro_batches: int) -> float:
        """For each micro-batch, a rank's slices go to the card twice, and their gradients come back."""
        frozen = profile.frozen_bytes * (profile.parameters - profile.trainable) - saved_by_packing(self.cfg, profile)
        each = 2 * frozen + 3 * profile.trained_bytes * profile.trainable
        return micro_batches * each / ranks if self.cfg.offload else 0.0

    def traffic(self, profile: ModelProfile, ranks: Ranks, workers: int, micro: int, length: float) -> float:
        gradients = 4 * profile.trainable
        if self.whole_model:
            return ring(ranks.size, 1.5 * profile.trained_bytes * profile.trainable)  # the updated weights follow
        # For each micro-batch: the weights, the blocks again for backward, and the gradients.
        gathered = 2 * (profile.parameters - profile.outside) * profile.bytes_per_number + 4 * profile.outside
        gathered -= int(2 * saved_by_packing(self.cfg, profile))
        if not self.cfg.cards and dist.get_backend(ranks.gradients) == "gloo":
            gradients *= 2  # its reduce-scatter is an all-reduce
        return math.ceil(self.cfg.batch_size / ranks.size / micro) * ring(ranks.size, gathered + gradients) / 2


def offloaded(cfg: Config, profile: ModelProfile, ranks: int) -> int:
    """The host memory that --offload takes. Weights and gradients are pinned, and the optimizer's state is not."""
    if not cfg.offload:
        return 0
    trained = [profile.trained_bytes * n * m for n, m in profile.shapes] * 2
    frozen = [profile.frozen_bytes * n for n in profile.others + (() if cfg.quantize else profile.packable)]
    frozen += [n // part for n in profile.packable for part in (2, four_bits.BLOCK) if cfg.quantize]
    if cfg.lora:  # an adapter's shapes may be unknown, and rounding up adds a half on average
        return sum(pinned(count / ranks) for count in frozen) + 20 * profile.trainable // ranks
    return sum(pinned(count / ranks) for count in trained) + profile.optimizer_bytes // ranks


def apply(plain: Strategy, job: Job) -> Strategy:
    return (shard_model if job.technique.cfg.shard == "model" else shard_optimizer)(plain, job)


def shard_optimizer(plain: Strategy, job: Job) -> Strategy:
    ranks, sending = job.ranks, Spans(job.ranks)

    def optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
        whole = plain.optimizer(cfg, model)

        def own_part(groups: list[dict[str, Any]], **defaults: Any) -> Any:
            """The strategy's optimizer, with the other ranks' parameters taken out."""
            for group, own in zip(whole.param_groups, groups, strict=True):
                for p in set(group["params"]) - set(own["params"]):
                    whole.state.pop(p, None)
                group["params"][:] = own["params"]
            return whole

        factory: Any = own_part
        groups = [group | {"params": list(group["params"])} for group in whole.param_groups]
        zero = ZeroRedundancyOptimizer(groups, factory, ranks.gradients, lr=cfg.lr)
        zero.optim.register_step_post_hook(sending.mark)
        zero.register_step_post_hook(sending.mark)
        return zero

    def agree(ranks: Ranks, mine: Outcome) -> Outcome:
        return plain.agree(ranks, replace(mine, waiting=[mine.waiting[0] + sending.take()]))

    def state(model: nn.Module, zero: Any) -> NamedTensors:
        everything = plain.state(model, zero.optim)
        if ranks.rank > 0:  # rank 0 has the same weights
            everything = ((key, value) for key, value in everything if not key.startswith("model/"))
        return split.collect(everything, ranks)

    def load_state(model: nn.Module, zero: Any, tensors: NamedTensors) -> None:
        own = {id(p) for group in zero.optim.param_groups for p in group["params"]}
        others = {f"optimizer/{name}" for name, p in model.named_parameters() if id(p) not in own}
        plain.load_state(model, zero.optim, (item for item in tensors if item[0].rpartition("/")[0] not in others))

    return replace(plain, optimizer=optimizer, agree=agree, state=state, load_state=load_state)


def shard_model(plain: Strategy, job: Job) -> Strategy:
    sharded = Sharded(plain, job)
    return replace(
        plain,
        build=sharded.build,
        batches=sharded.batches,
        wrap=lambda job, model: sharded.fsdp,
        optimizer=sharded.optimizer,
        gradients=sharded.gradients,
        clip=lambda cfg, model: split.clip(cfg, model, model.parameters(), job.ranks),
        agree=sharded.agree,
        val_loss=sharded.val_loss,
        forward=sharded.infer,
        state=sharded.state,
        load_state=sharded.load_state,
    )


class Lockstep(Batch):
    def on(self, device: torch.device, stop: threading.Event) -> Iterator[MicroBatch]:
        """Every micro-batch gathers weights from all ranks, so a stop may empty them but not drop them."""
        return ((collate([]) if stop.is_set() else micro).to(device) for micro in self.micros)


class Sharded:
    """The loop's `model` is a copy whose parameters are this rank's slices, in the memory that FSDP gathers from.

    So the optimizer, the loss scaler and the checkpoint see plain tensors, also when those are offloaded.
    """

    def __init__(self, plain: Strategy, job: Job) -> None:
        self.plain, self.ranks, self.gathering = plain, job.ranks, Spans(job.ranks)
        self.first_rows: dict[Tensor, int] = {}  # of each slice, within its whole weight

    def build(self, job: Job) -> LanguageModel:
        cfg, device, source = job.cfg, self.ranks.device, split.Source(job)
        lm = source.lm
        slices, unfilled = placeholder_copy(lm), list(lm.parameters())
        source.fill(list(lm.buffers()))
        self.fsdp: Any = LanguageModel(lm, source.traits)
        speedups.equip(self.fsdp, cfg, device, job.dtype, job.derived)
        options: dict[str, Any] = {"mesh": DeviceMesh.from_group(self.ranks.gradients, device.type)}
        if job.technique.cfg.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=memory.can_pin_much(device))
        # Gathered in 16 bits, or backward would keep autocast's copy of every block's weights on every rank.
        mixed = MixedPrecisionPolicy(job.dtype, torch.float32, building.weight_dtype(cfg, device, job.dtype))
        for unit in [*blocks(lm), self.fsdp]:  # the root comes last, and takes what is left
            inside = set(unit.parameters())
            whole = [p for p in unfilled if p in inside]
            source.fill(whole)
            unfilled = [p for p in unfilled if p not in inside]
            self.shard(unit, options if unit is self.fsdp else options | {"mp_policy": mixed})
            for p in whole:  # FSDP has copied this rank's slice, and the source still knows the parameter
                p.data = placeholder(p, p.device)
        source.close()

        with torch.no_grad(), hardware.autocast(device, job.dtype):
            self.fsdp(collate([]).to(device))  # FSDP may move its slices until the first forward
            cast(Any, self.fsdp).reshard()
            self.sharded: dict[str, Any] = dict(self.fsdp.named_parameters())
            found: dict[str, Any] = split.named_tensors(lm)
            for name, tensor in split.named_tensors(slices).items():
                if isinstance(found[name], DTensor):
                    self.first_rows[tensor] = self.ranks.rank * math.ceil(len(tensor) / self.ranks.size)
                    tensor.data = found[name].to_local()
                else:
                    tensor.data = found[name]
        self.slices = LanguageModel(slices, self.fsdp.traits)
        return self.slices

    def shard(self, unit: Any, options: dict[str, Any]) -> None:
        fully_shard(unit, **options)
        unit.set_force_sum_reduction_for_comms(True)  # gloo cannot average, only add
        unit.register_forward_pre_hook(self.gathering.mark, prepend=True)  # one on each side of FSDP's own
        unit.register_forward_pre_hook(self.gathering.mark)

    def optimizer(self, cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = self.plain.optimizer(cfg, model)
        if isinstance(optimizer, LeanAdamW):  # so that a slice is rounded as its rows of the whole weight would be
            optimizer.first_rows = self.first_rows
        return optimizer

    def batches(self, job: Job, loader: Loader, done: int) -> Iterator[Batch]:
        """Each rank works out the others' number of micro-batches too, and fills up its own with empty ones."""
        samplers = [StepSampler(job.train, job.cfg, job.shares, rank, done) for rank in range(self.ranks.size)]
        for batch, *shares in zip(self.plain.batches(job, loader, done), *samplers, strict=True):
            count = max(len(list(loader.arrange(job.train, share.rows))) for share in shares)
            micros = batch.micros + [collate([])] * (count - len(batch.micros))
            yield Lockstep(batch.step, micros, batch.tokens, batch.targets)

    def gradients(self, job: Job, fsdp: nn.Module, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
        self.gathering.marks.clear()
        for p in (*self.sharded.values(), *self.slices.parameters()):
            p.grad = None  # to add to a kept one on the host, FSDP would wait for every copy from the card
        # A scaler makes its state on the device where it is first used, which must be that of the slices.
        scaler.scale(next(self.slices.parameters()).new_zeros(()))
        loss = self.plain.gradients(job, fsdp, batch, scaler)
        for name, p in self.slices.named_parameters():
            if p.requires_grad and (grad := self.sharded[name].grad) is not None:
                p.grad = grad.to_local()
        split.share_overflow(self.slices, scaler, self.ranks)
        return loss

    def agree(self, ranks: Ranks, mine: Outcome) -> Outcome:
        """Count FSDP's communication as waiting. Only the forward's is timed, and backward's is estimated from it."""
        return self.plain.agree(ranks, waited(mine, 3 * self.gathering.take()))

    def val_loss(self, job: Job, model: nn.Module, loader: Loader) -> float:
        loss = split.val_loss(job, self.fsdp, loader.validation(job.val, job.shares), self.fsdp)
        self.fsdp.reshard()  # the root keeps what it gathered for a backward, which is not coming
        return loss

    def infer(self, job: Job, model: nn.Module, micro: MicroBatch) -> None:
        self.fsdp.eval()(micro)
        self.fsdp.train().reshard()

    def state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> NamedTensors:
        everything = self.plain.state(model, optimizer)
        if self.ranks.rank > 0:  # a scalar, such as AdamW's step, is not sliced, and rank 0 has it too
            everything = ((key, value) for key, value in everything if value.ndim)
        return split.collect(everything, self.ranks)

    def load_state(self, model: nn.Module, optimizer: torch.optim.Optimizer, tensors: NamedTensors) -> None:
        def own_slice(whole: Tensor) -> Tensor:
            rows = math.ceil(len(whole) / self.ranks.size)
            return whole[self.ranks.rank * rows :][:rows]

        self.plain.load_state(model, optimizer, ((key, own_slice(t) if t.ndim else t) for key, t in tensors))

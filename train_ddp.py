"""Train a causal language model with DistributedDataParallel.

    torchrun --nproc_per_node=2 train_ddp.py --model gpt2                   a short demo
    torchrun --nproc_per_node=2 train_ddp.py --model gpt2 --data book.txt   your own text
    python train_ddp.py --data book.txt                                     one process

torchrun starts this file once for each GPU. Every copy (a rank) holds the whole model and computes
the gradient of its share of a batch. An all-reduce then gives all of them the gradient of the whole
batch, so they take the same step and stay the same model. The same command resumes a stopped run.
"""

import inspect
import math
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import checkpoint
import config
import control
import hardware
import link
import network
import optim
import run_folder
from config import Config
from control import Peers, Ranks
from data import Batch, Loader, StepSampler, collate
from errors import Stopped
from export import export
from identity import identify
from job import Job
from model import LanguageModel, build_model
from prepare import prepare
from run import Run
from strategy import Outcome, Strategy


def connect(cfg: Config, peers: Peers) -> Ranks:
    """Take a device, and join two process groups: a fast one for gradients and a small one for control."""
    device = hardware.pick_device(cfg, peers.local_rank, peers.size)
    backend = hardware.pick_backend(peers.gather(cfg.backend), peers.gather(hardware.describe(device)))
    network.choose_interface(peers.node, peers.gather)
    dist.init_process_group(backend, store=peers.store, rank=peers.rank, world_size=peers.size, timeout=cfg.patience)
    control_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=cfg.timeout))
    assert dist.group.WORLD is not None
    speed = link.test(dist.group.WORLD, device, peers)  # on many home PCs the first all-reduce hangs, or is wrong
    return Ranks(peers.rank, peers.size, device, dist.group.WORLD, control_group, peers, speed)


def build(job: Job) -> LanguageModel:
    with job.ranks.peers.one_per_pc_first():  # the first may have to download it
        return build_model(job.cfg, job.architecture, job.ranks.device, job.dtype)


def batches(job: Job, loader: Loader, done: int) -> Iterator[Batch]:
    return loader.batches(StepSampler(job.train, job.cfg, job.shares, job.ranks.rank, done))


def wrap(job: Job, model: LanguageModel) -> nn.Module:
    if job.cfg.eval_only or (job.ranks.size == 1 and dist.get_backend(job.ranks.gradients) != "nccl"):
        return model  # nothing to send, and DDP does not run on Apple's GPUs
    for p in model.parameters():
        if p.requires_grad:  # all start from rank 0's weights; frozen ones come from the same files anyway
            dist.broadcast(p.detach(), group_src=0, group=job.ranks.gradients)
    # Buffers are constants here, so don't broadcast them at every forward. torch 2.13 renamed the option.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    quiet_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    ddp = DistributedDataParallel(
        model,
        process_group=job.ranks.gradients,
        init_sync=False,
        bucket_cap_mb=job.cfg.bucket_mb,  # a full bucket is sent while backward goes on
        gradient_as_bucket_view=True,  # .grad is the bucket, not a second copy
        find_unused_parameters=model.traits.has_unused,
        **quiet_buffers,
    )
    # DDP rearranges its buckets after the first backward, which changes the order of the sums. Spend
    # that on empty batches, so that a resumed run's first step rounds like an unbroken run's.
    for _ in range(2):
        with autocast(job):
            nothing = ddp(collate([]).to(job.ranks.device))
        nothing.backward()
    return ddp


def autocast(job: Job) -> torch.autocast:
    """Matrix products run in 16 bits. The weights, their gradients and the loss stay fp32."""
    mixed = job.dtype != torch.float32
    # Its cache would keep a 16-bit copy of every weight to the end of forward, and each is used only once.
    return torch.autocast(job.ranks.device.type, job.dtype if mixed else None, enabled=mixed, cache_enabled=False)


def gradients(job: Job, ddp: Any, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
    """Accumulate this rank's micro-batches, with one all-reduce. Returns its part of the batch's mean loss."""
    total = torch.zeros((), device=job.ranks.device)
    no_sync = getattr(ddp, "no_sync", nullcontext)
    for micro in batch.on(job.ranks.device, job.ranks.peers.stop):
        # Gradients add up locally until the last backward. no_sync must cover the forward too.
        with nullcontext() if micro.last else no_sync():
            with autocast(job):
                loss = ddp(micro, scaler.scale)
            scaler.scale(loss).backward()  # in fp16, small gradients would round to 0 unscaled
        total += loss.detach()  # not .item(), which would make the host wait for the GPU
    return total / job.ranks.size


def agree(ranks: Ranks, mine: Outcome) -> Outcome:
    """The step's one control message. It raises Stopped on every rank if any of them got a signal."""
    losses, norms, tokens, computing, waiting, save = ranks.exchange(
        [mine.loss, mine.norm, *mine.tokens, *mine.computing, *mine.waiting, mine.save]
    )
    return Outcome(mine.step, mine.targets, sum(losses), sum(norms) / ranks.size, tokens, computing, waiting, any(save))


@torch.no_grad()
def val_loss(job: Job, model: LanguageModel, loader: Loader) -> float:
    """The mean over every validation target. Not through DDP, since ranks have unequal numbers of rows."""
    model.eval()
    with autocast(job):
        losses = [model(micro) for micro in loader.validation(job.val, job.shares)]
    model.train()
    mine = sum(torch.stack(losses).tolist()) if losses else 0.0
    job.ranks.peers.gather()  # wait for the slowest rank here, where there is no time-out
    (sums,) = job.ranks.exchange([mine])
    return sum(sums) / int(job.val.targets.sum())


PLAIN_DDP = Strategy(
    build=build,
    batches=batches,
    wrap=wrap,
    optimizer=optim.make_optimizer,
    gradients=gradients,
    clip=optim.clip_gradients,
    agree=agree,
    after_step=lambda outcome: outcome,
    val_loss=val_loss,
    state=checkpoint.state,
    load_state=checkpoint.load_state,
    export=export,
    facts=dict,
)


def fit(job: Job, strategy: Strategy) -> None:
    cfg, ranks = job.cfg, job.ranks
    model = strategy.build(job)
    identity = identify(job)  # the same model and data on every PC, and as in the checkpoint?
    ddp = strategy.wrap(job, model)
    optimizer = strategy.optimizer(cfg, model)
    scaler = torch.amp.GradScaler(ranks.device.type, enabled=job.dtype == torch.float16)
    loader = Loader(cfg, ranks, job.micro_batch_size, model.traits, job.micro_batch_tokens)
    stopwatch = hardware.Stopwatch(model, ranks.device)
    run = Run(job, identity, strategy, model, optimizer, scaler, loader)  # loads the checkpoint, if there is one

    with suppress(Stopped):  # a signal drops the unfinished step, on all ranks together
        run.begin()
        for batch in strategy.batches(job, loader, run.step):
            optim.set_lr(optimizer, optim.lr_at(batch.step, cfg))
            hardware.seed_dropout(cfg.seed, batch.step, ranks.rank, ranks.device)
            optimizer.zero_grad(set_to_none=False)  # keep the tensors: they are DDP's buckets

            with run.rescue:  # the weights do not change in here, so a signal need not wait for it to end
                with stopwatch:
                    my_loss = strategy.gradients(job, ddp, batch, scaler)
                scaler.unscale_(optimizer)  # before clipping, which is about the gradients' true size
                my_norm = strategy.clip(cfg, model)
                loss, norm = torch.stack([my_loss, my_norm]).tolist()  # the step's one wait for the GPU

            computing, waiting = stopwatch.read()
            due = run.save_is_due()
            mine = Outcome(batch.step, batch.targets, loss, norm, [batch.tokens], [computing], [waiting], due)
            outcome = strategy.agree(ranks, mine)
            if math.isfinite(outcome.loss + outcome.norm):  # the same on every rank, so all skip a bad step together
                optimizer.step()
            scaler.update()  # halves the scale after an fp16 overflow

            if done := strategy.after_step(outcome):
                job.shares.observe(done.tokens, done.computing)  # a faster card gets more rows from now on
                run.log(done)
                if run.should_evaluate():
                    run.evaluate()
                if run.should_save(done):
                    run.save()
    run.finish()


def train(cfg: Config, ranks: Ranks, strategy: Strategy = PLAIN_DDP) -> None:
    with run_folder.claim(cfg, ranks) as saved:
        job = prepare(cfg, ranks, saved)  # the tokens, the defaults, the memory plan and the banner
        if cfg.uses_techniques:
            import techniques

            strategy = techniques.apply(strategy, job)
        if not cfg.dry_run:
            fit(job, strategy)


def main(strategy: Strategy = PLAIN_DDP) -> None:
    # torchrun tells each copy who it is: RANK among all, LOCAL_RANK on this PC (and so its GPU).
    rank, local_rank = int(os.environ.get("RANK", "0")), int(os.environ.get("LOCAL_RANK", "0"))
    size = int(os.environ.get("WORLD_SIZE", "1"))
    with control.flag_errors_printed_once():
        cfg = config.parse(sys.argv[1:])
    peers = Peers(rank, local_rank, size, cfg.timeout)
    with control.errors_end_all_ranks(peers):
        train(cfg, connect(cfg, peers), strategy)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

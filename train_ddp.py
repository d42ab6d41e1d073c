"""Train a causal language model with DistributedDataParallel.

    torchrun --nproc_per_node=2 train_ddp.py --model gpt2                   a short demo
    torchrun --nproc_per_node=2 train_ddp.py --model gpt2 --data book.txt   your own text
    python train_ddp.py --data book.txt                                     one process

torchrun starts this file once for each GPU. Every copy (a rank) holds the whole model and computes
the gradient of its share of a batch. An all-reduce then gives all of them the gradient of the whole
batch, so they take the same step and stay the same model. The same command resumes a stopped run.

Read it from the top: the ranks meet, each builds the model and takes its rows, and `fit` is the loop. Each
`strategy.x` in it is the function x here, unless a technique (--pipeline) or an objective (--dpo) replaces that.
"""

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
from torch.utils.data import DataLoader

import checkpoint
import optim
from config import Config, parse
from control import Peers, Ranks, errors_end_all_ranks, flag_errors_printed_once, ranks_may_restart
from data import Batch, Loader, Steps, StepSampler, a_step_ahead
from errors import Stopped
from job import Job
from model import LanguageModel, build_model
from planning.prepare import plan_and_fit
from running.ddp import CONSTANT_BUFFERS, is_needed, warmed_up
from running.export import export
from running.identity import identify
from running.resume import resume
from running.run import Run
from running.samples import Samples
from strategy import NamedTensors, Outcome, Strategy
from system import hardware, link, network, notebook


def start(argv: list[str], strategy: Strategy) -> None:
    # torchrun tells each copy who it is: RANK among all, LOCAL_RANK on this PC (and so its GPU).
    rank, local_rank = int(os.environ.get("RANK", "0")), int(os.environ.get("LOCAL_RANK", "0"))
    size = int(os.environ.get("WORLD_SIZE", "1"))
    with flag_errors_printed_once():
        cfg = parse(argv)
    peers = Peers(rank, local_rank, size, cfg.timeout)
    with errors_end_all_ranks(peers), ranks_may_restart(peers):
        train(cfg, connect(cfg, peers), strategy)  # it plans the run, and calls `fit`
    dist.destroy_process_group()


def connect(cfg: Config, peers: Peers) -> Ranks:
    """Take a device, and join two process groups: a fast one for gradients and a small one for control."""
    device = hardware.pick_device(cfg, peers.local_rank, peers.size)  # cuda:LOCAL_RANK, if there is one
    found = peers.gather(hardware.describe(device))
    backend = "nccl" if hardware.can_use_nccl(peers.gather(cfg.backend), found) else "gloo"  # it needs a GPU each
    network.choose_interface(peers.node, peers.gather)
    dist.init_process_group(
        backend, store=peers.store, rank=peers.rank, world_size=peers.size, timeout=cfg.collective_timeout
    )
    control_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=cfg.timeout))
    assert dist.group.WORLD is not None
    # On many home PCs an all-reduce hangs, or is wrong.
    speed = link.test(dist.group.WORLD, device, peers, cfg.low_bandwidth)
    return Ranks(peers.rank, peers.size, device, dist.group.WORLD, control_group, peers, speed)


def build(job: Job) -> LanguageModel:
    with job.ranks.peers.one_per_pc_first():  # the first may have to download it
        return build_model(job.cfg, job.architecture, job.ranks.device, job.dtype, job.derived)


def wrap(job: Job, model: LanguageModel) -> nn.Module:
    if not is_needed(job):
        return model
    job.ranks.start_alike(model)  # a broadcast of rank 0's weights
    ddp = DistributedDataParallel(
        model,
        process_group=job.ranks.gradients,
        init_sync=False,
        bucket_cap_mb=job.cfg.bucket_mb,  # a full bucket is sent while backward goes on
        gradient_as_bucket_view=True,  # .grad is the bucket, not a second copy
        find_unused_parameters=model.traits.has_unused,
        **CONSTANT_BUFFERS,
    )
    return warmed_up(ddp, job)


def batches(job: Job, loader: Loader, done: int) -> Iterator[Batch]:
    """This rank's rows of each step after `done`. The sampler is a DistributedSampler that yields a step at a time."""
    sampler = StepSampler(job.train, job.cfg, job.shares, job.ranks.rank, done)
    return a_step_ahead(DataLoader(Steps(job.train, loader), sampler=sampler, batch_size=None), job.ranks.device)


def fit(job: Job, strategy: Strategy) -> None:
    cfg, ranks = job.cfg, job.ranks
    strategy.before_loading(job)  # nothing, unless an objective has work here: a teacher scores the rows
    model = strategy.build(job)
    identity = identify(job)  # the same model and data on every PC, and as in the checkpoint?
    ddp = strategy.wrap(job, model)
    strategy.before_first_step(job, model, ddp)  # likewise: DPO scores its pairs with the starting model
    optimizer = strategy.optimizer(cfg, model)
    scaler = torch.amp.GradScaler(ranks.device.type, enabled=job.dtype == torch.float16)
    loader = Loader(cfg, ranks, job.micro_batch_size, model.traits, job.micro_batch_tokens)
    samples = Samples(job, strategy, model)  # the model's own answers, for each evaluation
    begun = resume(job, strategy, model, optimizer, scaler)  # from the checkpoint, or step 0
    run = Run(job, identity, strategy, model, optimizer, scaler, loader, start=begun, samples=samples)

    with suppress(Stopped):  # Ctrl-C drops the unfinished step, on all ranks together
        run.begin()
        for batch in strategy.batches(job, loader, begun.step):
            optim.set_lr(optimizer, optim.lr_at(batch.step, cfg, run.length.cooldown))
            optimizer.zero_grad(set_to_none=False)  # keep the tensors: they are DDP's buckets
            with run.computing(batch):
                with run.stopwatch:
                    loss = strategy.gradients(job, ddp, batch, scaler)
                scaler.unscale_(optimizer)  # before clipping, which is about the gradients' true size
                norm = strategy.clip(cfg, model)
                mine = run.outcome(batch, loss, norm)
            outcome = strategy.agree(ranks, mine)
            with run.updating():  # if another PC is lost now, this one saves only once the step is whole
                if math.isfinite(outcome.loss + outcome.norm):  # the same on every rank, so all skip a bad step
                    optimizer.step()
                scaler.update()  # halves the scale after an fp16 overflow
                if done := strategy.after_step(outcome):
                    job.shares.observe(done.tokens, done.computing)  # a faster card gets more rows from now on
                    run.log(done)

            if done and run.should_evaluate():
                run.evaluate()  # under --epochs auto, this may begin the cool-down or end the loop
            if done and run.should_save(done):
                run.save()
    run.finish()  # saves too, and writes model/


def gradients(job: Job, ddp: nn.Module, batch: Batch, scaler: torch.amp.GradScaler) -> Tensor:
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


def autocast(job: Job) -> torch.autocast:
    """Matrix products run in job.dtype, if that has 16 bits. The weights, their gradients and the loss stay fp32."""
    return torch.autocast(job.ranks.device.type, **hardware.amp(job.dtype))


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


def save(job: Job, facts: dict[str, Any], tensors: NamedTensors) -> None:
    """Every rank has the same weights and optimizer, so one writes them, to a folder that is named once it is whole."""
    rank = job.ranks.rank
    if rank == 0:
        checkpoint.write(job.cfg.folder, facts, tensors)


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
    save=save,
    export=export,
    facts=dict,
)


def train(cfg: Config, ranks: Ranks, strategy: Strategy = PLAIN_DDP) -> None:
    plan_and_fit(cfg, ranks, strategy, fit)  # the tokens, the defaults, the memory plan and the banner come first


def main(strategy: Strategy | list[str] = PLAIN_DDP, argv: list[str] | None = None) -> None:
    """A notebook calls main(["--model", "gpt2"]), or main(strategy, [...]), and gets a mistake as an exception."""
    if not isinstance(strategy, Strategy):
        return main(PLAIN_DDP, strategy)
    if argv is None or "RANK" in os.environ:
        return start(sys.argv[1:] if argv is None else argv, strategy)
    with notebook.lone_rank() as peers:
        cfg = parse(argv)
        train(cfg, connect(cfg, peers), strategy)


if __name__ == "__main__":
    main()

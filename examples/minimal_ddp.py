"""Distributed training in one file, on torch and transformers alone. Copy it and make it yours.

    torchrun --nproc_per_node=2 minimal_ddp.py --model gpt2 --data book.txt --out run --max-steps 100

It gives the losses of `train_ddp.py --val-fraction 0`, on any number of ranks. The same command resumes.
(For a tokenizer that adds BOS, such as Gemma's, train_ddp.py also puts one in front of every row.)
"""

import argparse
import math
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="gpt2")
parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
parser.add_argument("--out", type=Path, default=Path("run"))
parser.add_argument("--max-steps", type=int, default=100)
parser.add_argument("--seq-len", type=int, help="(default: the model's context, at most 1024)")
parser.add_argument("--batch-size", type=int, default=8, help="rows in a step, over all ranks")
parser.add_argument("--micro-batch-size", type=int, default=2, help="rows that a rank computes at once")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--save-every", type=int, default=50)


def lr_at(step: int, peak: float, steps: int) -> float:
    """A line up to the peak, then a cosine down to a tenth of it."""
    warmup = min(100, steps // 10)
    if step <= warmup:
        return peak * step / warmup
    return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup)))


def main(args: argparse.Namespace) -> None:
    # torchrun starts one copy of this file for each GPU, and tells each who it is.
    rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", local_rank) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if cuda else "gloo")
    # Older cards only emulate bf16. All ranks must choose alike, so the oldest card decides.
    native = torch.tensor(int(not cuda or torch.cuda.is_bf16_supported(including_emulation=False)), device=device)
    dist.all_reduce(native, dist.ReduceOp.MIN)
    dtype = torch.bfloat16 if native else torch.float16
    print(f"rank {rank} trains on {torch.cuda.get_device_name() if cuda else 'the CPU'}", flush=True)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).eval()  # no dropout
    ddp = DistributedDataParallel(model)
    matrices, vectors = ([p for p in model.parameters() if (p.ndim >= 2) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)  # or small gradients round to 0

    # A row is seq_len inputs and the token after each. The last row is short, and filled up with -100.
    seq_len = args.seq_len or min(1024, model.config.max_position_embeddings)
    ids = [*tokenizer.encode(args.data.read_text(encoding="utf-8-sig"), verbose=False), tokenizer.eos_token_id]
    rows = torch.tensor(ids + [-100] * (-(len(ids) - 1) % seq_len)).unfold(0, seq_len + 1, seq_len)

    done, checkpoint = 0, args.out / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in (("model", model), ("optimizer", optimizer), ("scaler", scaler)):
            part.load_state_dict(saved[name])
        done = saved["step"]

    for step in range(done + 1, args.max_steps + 1):
        # Every rank cuts the same global batch, from the step's number alone. Only then is it dealt out.
        epoch, index = divmod(step - 1, math.ceil(len(rows) / args.batch_size))
        order = np.random.RandomState([0, epoch]).permutation(len(rows))
        batch: Any = rows[order[index * args.batch_size :][: args.batch_size]]
        targets = int((batch[:, 1:] != -100).sum())
        # DistributedSampler would repeat rows to even out the ranks. Rows with no targets change nothing.
        batch = F.pad(batch, (0, 0, 0, -len(batch) % world_size), value=-100)
        micros = DataLoader(batch, args.micro_batch_size, sampler=DistributedSampler(batch, shuffle=False))

        total = torch.zeros((), device=device)
        for number, micro in enumerate(micros, 1):
            micro = micro.to(device)
            with nullcontext() if number == len(micros) else ddp.no_sync():  # only the last backward all-reduces
                with torch.autocast(device.type, dtype, enabled=cuda):
                    logits = ddp(micro[:, :-1].clamp(min=0), use_cache=False).logits
                loss = F.cross_entropy(logits.float().flatten(0, 1), micro[:, 1:].flatten(), reduction="sum") / targets
                scaler.scale(loss * world_size).backward()  # DDP averages over the ranks, and we want their sum
            total += loss.detach()

        for group in optimizer.param_groups:
            group["lr"] = lr_at(step, args.lr, args.max_steps)
        scaler.unscale_(optimizer)
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():  # the same on every rank
            optimizer.step()
        scaler.update()
        optimizer.zero_grad()

        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}  loss {total.item():.4f}", flush=True)
        if rank == 0 and (step % args.save_every == 0 or step == args.max_steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
            args.out.mkdir(parents=True, exist_ok=True)
            with open(checkpoint.with_suffix(".partial"), "wb") as file:
                torch.save(state | {"step": step}, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, checkpoint)  # atomic: a kill leaves the old checkpoint or the new one

    if rank == 0:
        model.save_pretrained(args.out / "model")
        tokenizer.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main(parser.parse_args())
    dist.destroy_process_group()  # once DDP is gone: as the group's last owner, it can hang gloo

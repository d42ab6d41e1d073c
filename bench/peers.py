"""What hometrain is measured against, each at its best: Trainer, TRL, Unsloth and a textbook DDP loop.

    python bench/peers.py CASES.json       as one rank of the first case in that file

All get SDPA, TF32, fused AdamW and tokens prepared beforehand, and none imports anything of hometrain's.
TRL and Unsloth have the conversations of hometrain's steps. `trl` takes them one at a time, with no padding and no
mask. `trl-padding-free` joins a micro-batch into one row, as packing does, and `trl-padded` sorts them by length and
pads. `trl-plain-loss` is `trl` with the model's own loss in place of TRL's fused one, which is written for GPUs.
"""

import json
import os
import runpy
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from typing import Any

if "--unsloth" in sys.argv:  # Its patches reach only what is imported after it.
    from unsloth import FastLanguageModel

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from common import DPO_BETA, DPO_LR, LORA_RANK, REPLIES, REWARD_LR, Case, Result, read_json, read_lines
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Meter(transformers.TrainerCallback):
    """The time and the number of targets so far, at the start of the first step and at the end of each."""

    def __init__(self, case: Case) -> None:
        self.case, self.targets, self.timed = case, 0, (case.warm_up, case.steps)
        self.marks: list[tuple[float, int]] = []
        Path(case.out).mkdir(parents=True, exist_ok=True)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self.marks and os.environ.get("RANK", "0") == "0":  # A run that takes turns is followed by its log.
            with open(Path(self.case.out, "metrics.jsonl"), "a") as log:
                print(json.dumps({"step": len(self.marks), "loss": None}), file=log)
        if self.case.device == "cuda" and len(self.marks) in self.timed:
            torch.cuda.synchronize()
        self.marks.append((time.perf_counter(), self.targets))

    def count(self, batch: dict[str, Any]) -> None:
        if not self.marks:
            self.on_step_end()
        self.targets = self.targets + (batch["labels"][:, 1:] != -100).sum()  # The sum stays on the device.

    def speed(self) -> float:
        (start, before), (end, after) = (self.marks[step] for step in self.timed)
        return int(after - before) / (end - start)


def counted(base: Any, meter: Meter) -> Any:
    class Counted(base):
        def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
            meter.count(inputs)
            return super().training_step(model, inputs, *more, **options)

    return Counted


def in_order(base: Any) -> Any:
    class InOrder(base):
        def _get_train_sampler(self, *_: Any) -> Any:
            return SequentialSampler(self.train_dataset)

    return InOrder


def device_of(case: Case) -> torch.device:
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if case.device == "cuda" else "cpu")


def load(case: Case) -> Any:
    """Load without prepare_model_for_kbit_training, whose fp32 copies of the embedding and head only cost memory."""
    dtype = DTYPES[case.precision] if case.lora else torch.float32
    options: dict[str, Any] = {"dtype": dtype, "use_cache": False}
    if case.side.startswith("trl"):
        options["device_map"] = {"": device_of(case)}
        if case.device == "cuda" and case.precision == "bf16" and find_spec("flash_attn"):
            options["attn_implementation"] = "flash_attention_2"
    if case.qlora:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(case.model, **options)
    if case.lora:
        import peft

        torch.manual_seed(0)
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, lora)
    for p in model.parameters() if case.device == "cpu" else ():
        p.data = p.data.clone()  # This takes the weights off the mapped file, as hometrain does.
    return model


def load_with_unsloth(case: Case) -> tuple[Any, Any]:
    """Its 4 bits are NF4 with double quantization. A row's last token is only a target, so it has one more."""
    model, tokenizer = FastLanguageModel.from_pretrained(
        case.model, max_seq_length=case.seq_len + 1, dtype=DTYPES[case.precision], load_in_4bit=case.qlora
    )
    adapters = {"r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "target_modules": LINEAR}
    return FastLanguageModel.get_peft_model(model, **adapters, use_gradient_checkpointing="unsloth"), tokenizer


def settings(case: Case) -> dict[str, Any]:
    """Give the training arguments that Trainer and TRL's trainers share."""
    return {
        "output_dir": case.out,
        "per_device_train_batch_size": case.micro,
        "gradient_accumulation_steps": case.accumulate,
        "max_steps": case.steps,
        "gradient_checkpointing": case.recompute,
        "learning_rate": 5e-5,
        "weight_decay": 0.1,
        "optim": "adamw_torch_fused",
        "bf16": case.precision == "bf16",
        "fp16": case.precision == "fp16",
        "use_cpu": case.device == "cpu",
        "ddp_backend": "gloo" if case.device == "cpu" and "RANK" in os.environ else None,
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def pad(batch: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Pad to the longest row, as the stock collators do. Rows of one length need no mask."""
    width = max(len(row["input_ids"]) for row in batch)
    fill = {"input_ids": 0, "labels": -100}
    out = {k: torch.tensor([row[k] + [v] * (width - len(row[k])) for row in batch]) for k, v in fill.items()}
    lengths = torch.tensor([len(row["input_ids"]) for row in batch])
    return out | ({"attention_mask": (torch.arange(width) < lengths[:, None]).long()} if lengths.min() < width else {})


def trainer(case: Case, rows: list[Any], meter: Meter) -> Result:
    order = "sequential" if case.side == "trainer-grouped" else "random"  # Those rows were grouped beforehand.
    model, arguments = load(case), transformers.TrainingArguments(**settings(case), train_sampling_strategy=order)
    counted(transformers.Trainer, meter)(model, arguments, pad, rows, callbacks=[meter]).train()
    return {"speed": meter.speed(), "losses": []}


def mean_loss(logits: torch.Tensor, labels: torch.Tensor, **ignored: Any) -> torch.Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


def textbook(case: Case, rows: Any, meter: Meter) -> Result:
    model, device, cuda = load(case), device_of(case), case.device == "cuda"
    varies = len({len(row["input_ids"]) for row in rows}) > 1
    if not dist.is_initialized():
        dist.init_process_group("nccl" if cuda else "gloo")
    if case.side.endswith("-compiled"):  # By region, as torchtitan does, it compiles in a tenth of the time.
        plain = model.get_base_model() if case.lora else model
        plain.loss_function = torch.compile(mean_loss, dynamic=varies)
        for block in plain.modules():
            if isinstance(block, transformers.GradientCheckpointingLayer):
                block.compile(dynamic=varies)
    ddp = DistributedDataParallel(model.to(device).train())
    trained = [p for p in ddp.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-5, weight_decay=0.1, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=case.precision == "fp16")
    dtype = torch.float16 if case.precision == "fp16" else torch.bfloat16
    sampler: DistributedSampler[Any] = DistributedSampler(rows)

    def batches() -> Iterator[dict[str, torch.Tensor]]:
        for epoch in count():
            sampler.set_epoch(epoch)
            for each in DataLoader(rows, case.micro, sampler=sampler, collate_fn=pad, pin_memory=cuda, drop_last=True):
                # The padding is on the right, so it needs no mask.
                yield {name: each[name].to(device, non_blocking=True) for name in ("input_ids", "labels")}

    def backward(batch: dict[str, torch.Tensor]) -> Any:
        with torch.autocast(device.type, dtype, enabled=case.precision != "fp32"):
            loss = ddp(**batch).loss / case.accumulate
        scaler.scale(loss).backward()
        return loss

    if varies and case.side.endswith("-compiled"):  # A new length can need a new graph, which must not be timed.
        for batch in islice(batches(), case.steps * case.accumulate):
            backward(batch)
        optimizer.zero_grad()
    stream = batches()
    for _ in range(case.steps):
        for left in reversed(range(case.accumulate)):
            meter.count(batch := next(stream))
            with ddp.no_sync() if left else nullcontext():
                loss = backward(batch)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()  # Any loop reads it for its log.
        meter.on_step_end()
    return {"speed": meter.speed(), "losses": []}


def our_steps(rows: list[Any], batch: int, seed: int = 0) -> list[list[Any]]:
    """Divide the rows into the steps of hometrain's first epoch."""
    order = np.random.RandomState([seed, 0]).permutation(len(rows))
    return [[rows[i] for i in order[start : start + batch]] for start in range(0, len(rows) - batch + 1, batch)]


def in_micro_batches(case: Case, rows: list[Any], flat: bool) -> list[Any]:
    """Arrange each step's conversations in the micro-batches that cost TRL the least.

    Padding is least when like lengths go together. A flat row's mask grows with its square, so those are evened out.
    """
    arranged, parts = [], case.batch // case.micro
    for step in our_steps(rows, case.batch)[: case.steps]:
        step.sort(key=lambda row: len(row["input_ids"]))
        arranged += [row for part in range(parts) for row in step[part::parts]] if flat else step
    return arranged


def sft(case: Case, rows: list[Any], meter: Meter) -> Result:
    """Train with TRL's SFTTrainer, whose default loss is its leanest, since it never holds all the logits."""
    import datasets
    import trl

    flat, kind = case.side in ("trl-padding-free", "unsloth"), in_order(counted(trl.SFTTrainer, meter))
    model, tokenizer = load_with_unsloth(case) if case.side == "unsloth" else (load(case), None)
    if case.side == "trl-plain-loss":  # Without Triton, the fused loss scores prompts too, and every logit twice.
        kind.compute_loss = transformers.Trainer.compute_loss
    own = {"padding_free": flat, "max_length": None, "logging_first_step": True, "logging_steps": case.steps + 1}
    tuner = kind(
        model=model,
        # The rows are ready, and Unsloth's preparation would swap in a collator that pads.
        args=trl.SFTConfig(**settings(case), **own, dataset_kwargs={"skip_prepare_dataset": True}),
        train_dataset=datasets.Dataset.from_list(in_micro_batches(case, rows, flat)),
        processing_class=tokenizer or transformers.AutoTokenizer.from_pretrained(case.model),
        callbacks=[meter],
    )
    tuner.train()
    return {"speed": meter.speed(), "losses": [float(tuner.state.log_history[0]["loss"])]}


def dpo(case: Case) -> Result:
    """Train with TRL's DPOTrainer. The speed is in pairs a CPU second, and counts the scoring by the reference."""
    import datasets
    import trl

    seconds = []

    class Timed(trl.DPOTrainer):
        def _precompute_ref_logps(self, *given: Any, **named: Any) -> Any:
            began = time.process_time()
            scored = super()._precompute_ref_logps(*given, **named)
            seconds.append(time.process_time() - began)
            return scored

    own: Any = {"beta": DPO_BETA, "max_length": case.seq_len + 1, "precompute_ref_log_probs": True, "logging_steps": 1}
    own |= {"learning_rate": DPO_LR, "lr_scheduler_type": "constant", "adam_beta2": 0.95}
    pairs = [pair for step in our_steps(read_lines(Path(case.data)), case.batch) for pair in step]
    tuner = in_order(Timed)(
        load(case),
        args=trl.DPOConfig(**settings(case) | own),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(case.model),
    )
    began = time.process_time()
    tuner.train()
    speed = len(pairs) / (sum(seconds) + time.process_time() - began)
    return {"speed": speed, "losses": [float(row["loss"]) for row in tuner.state.log_history if "loss" in row]}


def grpo(case: Case) -> Result:
    """Train with TRL's GRPOTrainer, on the same loss as ours: no KL, no scaling of advantages, a mean over tokens."""
    import datasets
    import trl

    marks: list[tuple[float, float]] = []  # at each step's end: the time, and the tokens of its replies

    class Logged(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
            if "reward" in logs:  # Reading that has waited for the card.
                marks.append((time.perf_counter(), logs["completions/mean_length"] * case.batch / case.ranks))
                with open(Path(case.out, "metrics.jsonl"), "a") as log:
                    print(json.dumps({"step": len(marks), "loss": None, "reward": logs["reward"]}), file=log)

    file, _, name = case.reward.rpartition(":")
    own: Any = {"num_generations": REPLIES, "max_completion_length": case.reply_tokens, "shuffle_dataset": False}
    own |= {"beta": 0.0, "scale_rewards": "none", "loss_type": "dapo", "logging_steps": 1}
    own |= {"learning_rate": REWARD_LR, "lr_scheduler_type": "constant", "adam_beta2": 0.95}
    prompts = [row for step in our_steps(read_lines(Path(case.data)), case.batch // REPLIES) for row in step]
    model = load(case)
    model.config.use_cache = model.generation_config.use_cache = True
    trl.GRPOTrainer(
        model,
        reward_funcs=runpy.run_path(file)[name],
        args=trl.GRPOConfig(**settings(case) | own),
        train_dataset=datasets.Dataset.from_list(prompts),
        processing_class=transformers.AutoTokenizer.from_pretrained(case.model),
        callbacks=[Logged()],
    ).train()
    timed = marks[max(1, case.warm_up) - 1 :]
    return {"speed": sum(tokens for _, tokens in timed[1:]) / (timed[-1][0] - timed[0][0]), "losses": []}


def measure(case: Case) -> Result:
    """Run one rank of a case. The result is that of all its ranks."""
    if case.side in ("trl", "trl-plain-loss") and not case.reward:
        case = replace(case, micro=1, accumulate=case.micro * case.accumulate)
    if case.device == "cuda":
        torch.cuda.set_device(device_of(case))
        torch.set_float32_matmul_precision("high")
    loop = {"trainer": trainer, "textbook": textbook, "trl": sft, "unsloth": sft}[case.side.split("-")[0]]
    by_itself = dpo if case.dpo else grpo if case.reward else None
    mine = by_itself(case) if by_itself else loop(case, read_json(Path(f"{case.data}.rows")), Meter(case))
    resident = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    mine["peak"] = (torch.cuda.max_memory_allocated() if case.device == "cuda" else resident) / 2**20
    every = [mine] * case.ranks
    if case.ranks > 1:
        dist.all_gather_object(every, mine)
    return mine | {"speed": sum(rank["speed"] for rank in every), "peak": max(rank["peak"] for rank in every)}


if __name__ == "__main__":
    first = Case(**read_json(Path(sys.argv[1]))[0])
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // first.ranks))
    result = measure(first)
    if os.environ.get("RANK", "0") == "0":
        first.report(result)
    if dist.is_initialized():
        dist.destroy_process_group()

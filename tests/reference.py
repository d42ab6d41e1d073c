"""The design's rule in plain PyTorch: one process, one row at a time, and none of the product's code."""

import math

import numpy as np
import torch
import torch.nn.functional as F
import transformers


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def stream(folder, *files):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [i for file in files for i in [*tokenizer.encode(file.read_text()), tokenizer.eos_token_id]]


def cut(ids, seq_len):
    """Rows of (inputs, labels)."""
    pieces = [ids[i : i + seq_len + 1] for i in range(0, len(ids) - 1, seq_len)]
    return [(piece[:-1], piece[1:]) for piece in pieces]


def mean_loss(model, rows):
    total = sum(
        F.cross_entropy(model(torch.tensor([inputs])).logits[0], torch.tensor(labels), reduction="sum")
        for inputs, labels in rows
    )
    return total / sum(label != -100 for _, labels in rows for label in labels)


def batches(rows, batch_size, steps, seed=0):
    found = []
    for epoch in range(steps):
        order = np.random.RandomState([seed, epoch]).permutation(len(rows))
        found += [[rows[i] for i in order[start : start + batch_size]] for start in range(0, len(rows), batch_size)]
    return found[:steps]


def rate(step, steps, lr, warmup):
    cosine = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup)))
    return lr * (step / warmup if step <= warmup else cosine)


def adamw(model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


def step(model, optimizer, rows, lr):
    return descend(model, optimizer, mean_loss(model, rows), lr)


def descend(model, optimizer, loss, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item(), norm.item()


def train(folder, rows, batch_size, steps, lr, warmup):
    """The trained model, and each step's loss and gradient norm."""
    model = load(folder)
    return model, *run(model, rows, batch_size, steps, lr, warmup)


def with_adapters(model, rank, **settings):
    import peft

    torch.manual_seed(0)
    usual = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **usual | settings))


def run(model, rows, batch_size, steps, lr, warmup):
    """Train this model. Returns each step's loss and gradient norm."""
    optimizer = adamw(model)
    log = [
        step(model, optimizer, batch, rate(number, steps, lr, warmup))
        for number, batch in enumerate(batches(rows, batch_size, steps), 1)
    ]
    return [loss for loss, _ in log], [norm for _, norm in log]


def short_run(model, folder, text):
    """The same for the flags of the `short` fixture."""
    return run(model, cut(stream(folder, text), 16), 6, 3, 1e-2, 1)

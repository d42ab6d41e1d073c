"""The flags that do not go together, and the numbers that are too large. Every Config is checked when it is made."""

import codecs
import re
from typing import Any

from errors import UserError
from flags.arguments import spelling
from flags.run_flags import CLIENT
from system.shares import fixed_shares

BUILT_IN = "builtin:qwen3"  # as --model: see modeling/built_in.py
SELF = "self"  # as --teacher
# The largest numbers that the flags take. Beyond them the start-up would take hours or overflow, before any plan
# could say that the run does not fit.
MOST = {
    **{"layers": 512, "heads": 1024, "width": 65_536, "mlp_width": 2**20, "size": 10**11, "lora": 8192},
    **{"seq_len": 2**20, "batch_size": 2**20, "epochs": 10**9, "replies": 1024, "reply_tokens": 2**20},
    **{"memory_gb": 10**6, "cards": 10**6, "bucket_mb": 10**6, "noise_multiplier": 10**6},
    **{"nproc_per_node": 128, "nnodes": 1024},
}
ANY_FLOAT = 1e30  # the arithmetic is fp32 at best, which ends at 3e38


def check(cfg: Any) -> None:
    """Refuse flags that contradict each other. `cfg` is a Config, whose file imports this one."""
    bpe = re.fullmatch(r"bpe:(.*)", cfg.tokenizer or "")
    sized = cfg.layers or cfg.heads or cfg.width
    writes = "--reward" if cfg.reward else "--teacher self" if cfg.teacher == SELF else None
    # fmt: off
    for wrong, message in [
        (sized and not cfg.from_scratch, "--layers, --heads and --width size a new model; add --from-scratch"),
        (cfg.given(["size", "mlp_width"]) and not cfg.from_scratch,
         "--size and --mlp-width are for a new model; add --from-scratch"),
        (cfg.model == BUILT_IN and not (cfg.from_scratch and (cfg.size or cfg.tokenizer)),
         f"{BUILT_IN} has no weights and no tokenizer; add --from-scratch --size 10M"),
        (cfg.size and (cfg.private or cfg.federated),
         "--size chooses by the text, and would tell of it; give --layers, --width and a published --tokenizer"),
        (cfg.size and cfg.cards and not cfg.data, "--size chooses by the text; add --data"),
        (cfg.given(["momentum", "muon_beta2"]) and cfg.optimizer != "muon" and not cfg.size,
         "--momentum and --muon-beta2 belong to Muon, and AdamW has --betas; add --optimizer muon, or drop them"),
        (cfg.trains_tokenizer and not cfg.from_scratch,
         f"pretrained weights do not fit a new tokenizer; add --from-scratch or drop --tokenizer {cfg.tokenizer}"),
        (bpe and not (bpe[1].isdecimal() and 257 <= int(bpe[1]) <= 1_000_000),
         "--tokenizer bpe:N needs N from 257 (the bytes and the end token) to 1000000; try bpe:8000"),
        (cfg.chat_template and cfg.tokenizer == "char",
         "--tokenizer char knows only the text's characters, not a template's; use bpe:N, or drop --chat-template"),
        (cfg.lora and cfg.from_scratch, "--lora would freeze random weights; drop --lora or --from-scratch"),
        (cfg.quantize and not cfg.lora, "4-bit weights cannot be trained themselves; add --lora 16"),
        (not cfg.lora and (cfg.lora_alpha or cfg.skip_merge or set(cfg.lora_targets) - {"auto", "all"}),
         "--lora-alpha, --lora-targets and --skip-merge belong to LoRA; add --lora 16"),
        (cfg.lean and cfg.lora, "--lean is for tuning every weight, and --lora freezes them; give one"),
        (cfg.lean and cfg.precision in ("fp32", "fp16"), "--lean keeps the weights in bf16; drop --precision"),
        (cfg.lean and cfg.optimizer == "muon", "--lean is a form of AdamW; drop it or --optimizer muon"),
        (cfg.lean and (cfg.private or cfg.local_steps or cfg.compress != "none"),
         "privacy, --local-steps and --compress need weights and gradients in fp32; drop --lean"),
        (cfg.balance_loss and (cfg.private or cfg.local_steps),
         "--balance-loss ties together all the rows of a step, which privacy and --local-steps keep apart; drop it"),
        (cfg.compile and cfg.no_compile, "--compile and --no-compile exclude each other; give one"),
        (cfg.balance_loss and cfg.compile, "--compile would take in the hooks of --balance-loss; drop one"),
        (cfg.dpo and not cfg.data and not cfg.eval_only and not cfg.cards,
         "--dpo needs chosen and rejected answers, and the demo has none; add --data"),
        (cfg.dpo and cfg.private, "privacy clips the gradient of one text at a time, and --dpo has two; drop one"),
        (cfg.dpo and cfg.local_steps,
         "--local-steps weighs each worker by its tokens, and --dpo every pair alike; drop one, or try --compress"),
        (cfg.dpo and cfg.balance_loss, "--balance-loss is scaled for a mean over tokens, not over pairs; drop it"),
        (cfg.dpo and cfg.from_scratch, "--dpo stays near the starting model, which would be random; drop one"),
        (cfg.objective_flags[1:], f"{' and '.join(cfg.objective_flags)} each say what is learnt; give one of them"),
        (not cfg.teacher and cfg.given(["teacher_weight", "teacher_top", "teacher_quantize"]),
         "--teacher-weight, --teacher-top and --teacher-quantize belong to distillation; add --teacher MODEL"),
        (re.fullmatch(r"\S+\.(txt|md)", cfg.system or ""),
         f'--system takes the message itself; for a file, give --system "$(cat {cfg.system})"'),
        (cfg.teacher_system is not None and cfg.teacher != SELF, "--teacher-system needs --teacher self; add that"),
        (cfg.teacher == SELF and cfg.teacher_quantize, "--teacher self is the student itself; drop --teacher-quantize"),
        (not writes and cfg.given(["replies", "reply_tokens"]),
         "--replies and --reply-tokens are for replies that the model writes; add --reward or --teacher self"),
        (writes and not (cfg.data or cfg.eval_only or cfg.cards),
         f"{writes} needs prompts, and the demo has none; add --data"),
        (writes and cfg.from_scratch, f"{writes} needs a model that can write already; drop --from-scratch"),
        (writes and cfg.speaker, f"{writes} reads prompts, and not a chat log; drop --speaker"),
        (writes and (cfg.private or cfg.federated),
         f"{writes} sends prompts and replies to every rank, which would give private or federated data away; drop it"),
        (writes and cfg.local_steps,
         f"{writes} needs one model on all ranks, and --local-steps lets them drift apart; try --compress"),
        (cfg.reward and cfg.replies < 2, "--reward compares a prompt's replies with each other; raise --replies"),
        (cfg.keep and cfg.from_scratch, "--keep holds the model to what it knew, which is nothing yet; drop it"),
        (cfg.keep and (cfg.private or cfg.federated or cfg.dpo or cfg.balance_loss),
         "--keep adds a row to each step, which privacy, --federated, --dpo and --balance-loss cannot take; drop it"),
        (cfg.teacher == "", "--teacher is empty; name a model"),
        (cfg.teacher and (cfg.private or cfg.federated),
         "a teacher's scores go to every rank, and would give private or federated texts away; drop --teacher"),
        (cfg.add_tokens and cfg.private and cfg.lora,
         "privacy cannot clip the rows that LoRA trains for new tokens; drop --add-tokens"),
        (cfg.add_tokens and cfg.base != cfg.model, "an adapter keeps its tokens; name its merged model instead"),
        (not all(map(str.strip, cfg.add_tokens)), "--add-tokens has an empty token; check its quotes"),
        (cfg.cards and cfg.memory_gb, "--cards and --memory-gb both give the memory; give one"),
        (cfg.data_weights and len(cfg.data_weights) != len(cfg.data),
         f"--data-weights has {len(cfg.data_weights)} numbers and --data {len(cfg.data)} arguments; give one for each, "
         "and put quotes around a glob"),
        (cfg.data_weights and not any(cfg.data_weights), "--data-weights are all 0; raise one"),
        (cfg.data_weights and cfg.private, "privacy draws every document with the same chance; drop --data-weights"),
        (cfg.data_weights and cfg.federated, "each federated client has data of its own to weigh; drop --data-weights"),
        (cfg.val_data and cfg.val_fraction is not None, "--val-data and --val-fraction exclude each other; give one"),
        (cfg.max_steps and cfg.epochs not in (None, "auto"),
         "--max-steps and --epochs both set the run's length; give one"),
        (cfg.early_stop and cfg.epochs == "auto", "--early-stop and --epochs auto both end the run; give one"),
        (cfg.prompts == "", "--prompts is empty; name a file"),
        (cfg.lr and (cfg.min_lr or 0) > cfg.lr, f"--min-lr is above the learning rate {cfg.lr:g}; lower it"),
        (cfg.exclusive_flags[1:],
         f"{' and '.join(cfg.exclusive_flags)} each replace DDP's all-reduce in their own way; give one of them"),
        (cfg.offload and cfg.shard != "model", "--offload moves a sharded model to host memory; add --shard model"),
        (cfg.pipeline == 1, "a pipeline needs 2 stages or more; raise --pipeline, or drop it"),
        (cfg.pipeline_layers and len(cfg.pipeline_layers) != cfg.pipeline,
         f"--pipeline-layers needs a number for each stage; add --pipeline {len(cfg.pipeline_layers)}"),
        (cfg.optimizer == "muon" and cfg.shard == "model",
         "Muon needs whole matrices, and --shard model slices them; use --pipeline or --shard optimizer"),
        (not cfg.local_steps and (cfg.federated or (cfg.outer_lr, cfg.outer_momentum) != (None, None)),
         "--federated, --outer-lr and --outer-momentum belong to local steps; add --local-steps 50"),
        (not cfg.local_steps and (cfg.outer_bits, cfg.outer_optimizer) != (16, "sgd"),
         "--outer-bits and --outer-optimizer belong to local steps; add --local-steps 50"),
        ((cfg.secure_sum or cfg.no_secure_sum) and not cfg.federated,
         "--secure-sum and --no-secure-sum are for clients; add --federated --local-steps 20"),
        (cfg.secure_sum and cfg.no_secure_sum, "--secure-sum and --no-secure-sum exclude each other; give one"),
        (cfg.secure_sum and cfg.outer_bits != 16,
         "--secure-sum needs one scale for all clients, and --outer-bits gives each its own; drop one"),
        (not cfg.federated and any(CLIENT in path for path in (*cfg.data, *cfg.val_data, cfg.out)),
         f"{CLIENT} in a path stands for a client's number; add --federated --local-steps 50"),
        ((cfg.federated or cfg.private) and not cfg.data, "the demo is neither federated nor private; add --data"),
        ((cfg.federated or cfg.private) and cfg.trains_tokenizer,
         f"--tokenizer {cfg.tokenizer} would be trained on the text and give it away; name a published tokenizer"),
        (cfg.epsilon and cfg.noise_multiplier, "--epsilon and --noise-multiplier both set the noise; give one"),
        (not cfg.private and cfg.given(["delta", "per_example_clip"]),
         "--delta and --per-example-clip give no privacy by themselves; add --epsilon 8"),
        (cfg.private and cfg.exclusive_flags and not cfg.federated,
         f"privacy needs each document's whole gradient and one noised sum; drop {' '.join(cfg.exclusive_flags)}"),
        (cfg.private and cfg.dropout, "one document more would change the others' dropout masks, which voids privacy; "
                                      "drop --dropout"),
        (cfg.private and cfg.precision == "fp16",
         "fp16 skips steps depending on the data, which voids privacy; use --precision bf16 or fp32"),
        (cfg.compress != "powersgd" and cfg.given(["powersgd_rank"]),
         "--powersgd-rank belongs to PowerSGD; add --compress powersgd"),
        (cfg.eval_only and cfg.overwrite, "--eval-only would delete the run that it evaluates; drop --overwrite"),
    ]:
        # fmt: on
        if wrong:
            raise UserError(message)
    fixed_shares(cfg.shares)
    check_limits(vars(cfg))
    try:
        "".encode(codecs.lookup(cfg.encoding or "utf-8").name)
    except LookupError:
        raise UserError(f"--encoding {cfg.encoding} is not a text encoding; try utf-8, cp932 or euc-jp") from None


def check_limits(flags: dict[str, Any]) -> None:
    for name, given in flags.items():
        most = MOST.get(name, ANY_FLOAT)
        for value in given if isinstance(given, tuple) else [given]:
            if isinstance(value, int | float) and value > most:
                limit = f"{most:,}" if name in MOST else f"{most:g}"
                raise UserError(f"{spelling(name)} {value} is above the limit of {limit}; lower it")

"""Every flag, declared as a field of a frozen dataclass. None means "work it out", which planning/resolve.py does."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from flags import command_line
from flags.arguments import (
    COUNT,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    SECONDS,
    WEIGHT,
    WHOLE,
    Parser,
    Resume,
    count_or_auto,
    flag,
    gigabytes,
    or_word,
    parameters,
    parser_for,
    pinned,
    reward_name,
    spelling,
)
from flags.card_models import names_or_sizes
from flags.checks import SELF, check
from reading.adapters import adapter_settings
from reading.prompt_records import PromptReader

FIXED, SILENT, PER_PC = Resume.FIXED, Resume.SILENT, Resume.PER_PC
OUTER_LR, OUTER_MOMENTUM = 1.0, 0.6  # the best on short runs, in docs/benchmarks.md
KEEP = 1.0
THINKING_TOKENS = 2048
CLEANINGS = ["aozora", "no-aozora", "contacts", "duplicates"]
# The flags that --size chooses, beside --model and the run's length.
SIZED = (
    *("layers", "heads", "width", "mlp_width", "tokenizer", "seq_len", "batch_size"),
    *("optimizer", "lr", "momentum", "muon_beta2", "betas", "weight_decay", "schedule", "warmup_steps", "min_lr"),
)
# The flags that only --help-all shows. Any other is in --help, and so is one that you add.
ADVANCED = (
    *("base_model", "pin", "layers", "heads", "width", "mlp_width", "tokenizer", "add_tokens", "dropout"),
    *("lora_alpha", "lora_targets", "trust_remote_code"),
    *("data_weights", "val_data", "val_fraction", "text_field", "encoding", "clean", "speaker", "chat_template"),
    "no_mask",
    *("optimizer", "lean", "balance_loss", "dpo", "teacher", "teacher_weight", "teacher_top", "teacher_quantize"),
    *("teacher_system", "replies", "reply_tokens", "keep", "system", "reward"),
    *("schedule", "min_lr", "warmup_steps", "betas", "momentum", "muon_beta2", "weight_decay", "grad_clip", "seed"),
    *("device", "precision", "micro_batch_size", "shares", "memory_gb", "cards", "activation_checkpointing"),
    *("compile", "no_compile", "timeout", "shard", "offload", "pipeline", "pipeline_layers"),
    *("backend", "bucket_mb", "compress", "powersgd_rank", "local_steps", "federated"),
    *("secure_sum", "no_secure_sum", "trusted_network"),
    *("outer_lr", "outer_momentum", "outer_optimizer", "outer_bits"),
    *("epsilon", "noise_multiplier", "delta", "per_example_clip"),
    *("log_every", "eval_every", "samples", "prompts", "save_every", "stop_after", "early_stop", "eval_only"),
    *("skip_merge", "tensorboard"),
)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Which model, and how it is built. A teacher, a base or a finished run's model needs only these of the flags."""

    model: str = flag("model", "gpt2", "a Hugging Face causal language model, or a LoRA adapter", metavar="NAME|DIR",
                      resume=PER_PC, path=True)
    base_model: str | None = flag("model", None, "where the base of an adapter or of a run is now, if it has moved "
                                  "(default: where it was)", metavar="NAME|DIR", resume=PER_PC, path=True)
    pin: tuple[str, ...] = flag("model", (), "use these revisions of models on the Hub (default: those that the run "
                                "began with)", type=pinned, nargs="+", metavar="NAME@REVISION", resume=PER_PC)
    from_scratch: bool = flag("model", False, "take that model's architecture, with random weights", resume=FIXED)
    size: int | None = flag("model", None, "with --from-scratch, choose the architecture, the tokenizer and the "
                            "training for this many parameters (default: off)", type=parameters, metavar="10M",
                            resume=FIXED)
    layers: int | None = flag("model", None, "with --from-scratch (default: the model's)", type=COUNT, resume=FIXED)
    heads: int | None = flag("model", None, "with --from-scratch (default: the model's, or --width / 64)", type=COUNT,
                             resume=FIXED)
    width: int | None = flag("model", None, "with --from-scratch (default: the model's)", type=COUNT, resume=FIXED)
    mlp_width: int | None = flag("model", None, "with --from-scratch (default: the model's, scaled by --width)",
                                 type=COUNT, resume=FIXED)
    tokenizer: str | None = flag("model", None, "char and bpe:N are trained on your text (default: the model's)",
                                 metavar="NAME|DIR|char|bpe:N", resume=PER_PC, path=True)
    add_tokens: tuple[str, ...] = flag("model", (), "new tokens for the tokenizer and the model (default: none)",
                                       nargs="+", metavar="TOKEN", resume=FIXED)
    dropout: float = flag("model", 0.0, "its masks depend on how a batch is split", type=FRACTION, metavar="P")
    lora: int | None = flag("model", None, "train only low-rank adapters (default: off)", type=COUNT, metavar="RANK",
                            resume=FIXED)
    lora_alpha: float | None = flag("model", None, "the adapters are scaled by this over the rank (default: twice the "
                                    "rank)", type=POSITIVE, metavar="A", resume=FIXED)
    lora_targets: tuple[str, ...] = flag("model", ("auto",), "the layers that get adapters; auto is all but a "
                                         "mixture's experts", nargs="+", metavar="auto|all|attention|NAME",
                                         resume=FIXED)
    quantize: str | None = flag("model", None, "shrink the weights that --lora freezes (default: off)",
                                choices=["4bit"], resume=FIXED)
    trust_remote_code: bool = flag("model", False, "let the model run its own Python code", resume=PER_PC)
    seq_len: int = flag("data", 0, "tokens in a row (default: 1024 or the longest conversation, within the model's "
                        "context)", type=COUNT, resume=FIXED)
    lean: bool = flag("training", False, "tune every weight in 6 bytes and not 16; changes the result slightly",
                      resume=FIXED)
    seed: int = flag("training", 0, "for the order of rows, new weights and dropout", type=WHOLE, resume=FIXED)
    activation_checkpointing: bool = flag("hardware", False, "recompute activations: less memory, a third more work",
                                          resume=PER_PC)
    compile: bool = flag("hardware", False, "always use torch.compile (default: on a card, if the run is long enough "
                         "to gain by it)", resume=PER_PC)

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "ModelSpec":
        """From flags by name, such as a checkpoint's settings. Those that are not about the model are ignored."""
        own = {item.name: flags[item.name] for item in fields(ModelSpec) if item.name in flags}
        return cls(**command_line.frozen(own))

    @property
    def trains_tokenizer(self) -> bool:
        return self.tokenizer == "char" or (self.tokenizer or "").startswith("bpe:")

    @property
    def base(self) -> str:
        """The model that has the weights: --model, or the one that its adapter was made for."""
        adapter = adapter_settings(self.model)
        return (self.base_model or str(adapter["base_model_name_or_path"])) if adapter else self.model

    @property
    def pins(self) -> dict[str, str]:
        return {name: revision for name, _, revision in (pin.rpartition("@") for pin in self.pin)}

    def revision(self, name: str) -> str | None:
        """Which revision of that model on the Hub to read. An adapter records its base's."""
        adapter = adapter_settings(self.model)
        is_its_base = name == adapter.get("base_model_name_or_path")
        return self.pins.get(name) or (adapter.get("revision") if is_its_base else None)


@dataclass(frozen=True, kw_only=True)
class Config(ModelSpec):
    """All the flags of a run."""

    data: tuple[str, ...] = flag("data", (), "files, folders, globs or hf:OWNER/NAME (default: a short demo)",
                                 nargs="+", metavar="PATH", resume=PER_PC, path=True)
    data_weights: tuple[float, ...] = flag("data", (), "the share of the rows for each argument of --data (default: "
                                           "every row once)", type=NON_NEGATIVE, nargs="+", metavar="W", resume=FIXED)
    val_data: tuple[str, ...] = flag("data", (), "validation data (default: held out from --data)",
                                     nargs="+", metavar="PATH", resume=PER_PC, path=True)
    val_fraction: float | None = flag("data", None, "the share held out, 0 for none "
                                      "(default: about 0.05, up to 32,768 tokens)", type=FRACTION, metavar="F",
                                      resume=SILENT)
    text_field: str | None = flag("data", None, "the key or column that holds the text (default: detected)",
                                  metavar="NAME", resume=PER_PC)
    encoding: str | None = flag("data", None, "such as cp932 (default: detected)", metavar="NAME", resume=PER_PC)
    clean: tuple[str, ...] = flag("data", (), "remove Aozora Bunko's notation even in doubt, or never; mask all data "
                                  "as chat logs are; drop repeated documents (default: off)", nargs="+",
                                  choices=CLEANINGS, resume=PER_PC)
    no_mask: bool = flag("data", False, "learn keys too, and the contacts, card numbers and passwords in chat logs and "
                         "mail", resume=PER_PC)
    speaker: tuple[str, ...] = flag("data", (), "whose messages in a chat log are the answers; none reads the log as "
                                    "plain text (default: list the speakers)", nargs="+", metavar="NAME", resume=PER_PC)
    chat_template: str | None = flag("data", None, "lay conversations out with this Jinja file, or with this model's "
                                     "template (default: the tokenizer's, or a simple one)", metavar="FILE|MODEL",
                                     resume=PER_PC, path=True)
    system: str | None = flag("data", None, "the system message of conversations that have none, in training and in "
                              "the export (default: the template's)", metavar="TEXT", resume=FIXED)

    batch_size: int = flag("training", 8, "rows in a step, over all ranks together", type=COUNT, resume=FIXED)
    max_steps: int = flag("training", 0, "length of the run in steps, or its limit with --epochs auto (default: from "
                          "--epochs)", type=COUNT)
    epochs: float | str | None = flag("training", None, "length of the run in passes over the data; auto goes on while "
                                      "the held-out loss falls (default: auto for small data, else 1)",
                                      type=or_word("auto", POSITIVE), metavar="E|auto", resume=SILENT)
    optimizer: str = flag("training", "adamw", "muon suits --from-scratch", choices=["adamw", "muon"], resume=FIXED)
    balance_loss: float | None = flag("training", None, "the weight of the loss that keeps a mixture's experts equally "
                                      "busy (default: off)", type=POSITIVE, metavar="W", objective="balance.Balance")
    dpo: float | None = flag("training", None, "learn from chosen and rejected answers; 0.1 is usual, and more stays "
                             "nearer the starting model (default: off)", type=POSITIVE, metavar="BETA",
                             objective="dpo.Dpo", resume=FIXED)
    teacher: str | None = flag("training", None, "learn from this model's probabilities too: distillation; self is "
                               "the starting model, which sees more (default: off)", metavar="NAME|DIR|self",
                               objective="distillation.Distillation", resume=PER_PC, path=True)
    teacher_system: str | None = flag("training", None, "with --teacher self, a system prompt to bake in (default: the "
                                      "teacher sees each record's passage)", metavar="FILE", resume=PER_PC, path=True)
    teacher_weight: float = flag("training", 0.5, "the teacher's share of the loss", type=WEIGHT, metavar="W")
    teacher_top: int = flag("training", 32, "the teacher's likeliest tokens that are kept for each target", type=COUNT,
                            resume=FIXED)
    teacher_quantize: str | None = flag("training", None, "shrink the teacher's weights (default: off)",
                                        choices=["4bit"], resume=FIXED)
    reward: tuple[str, ...] = flag("training", (), "learn from these checks of the model's own replies: GRPO (default: "
                                   "off)", type=reward_name, nargs="+", metavar="exact|number|json|FILE[:NAME]",
                                   objective="rewards.Rewards", resume=PER_PC)
    replies: int = flag("training", 8, "that the model writes to a prompt, for --reward or --teacher self", type=COUNT)
    reply_tokens: int = flag("training", 256, "the most tokens of such a reply (default: 256, or "
                             f"{THINKING_TOKENS} for a model that thinks)", type=COUNT)
    keep: float | None = flag("training", None, "how firmly the model is held to what it knew, 0 for off (default: "
                              f"{KEEP:g} for a chat model)", type=NON_NEGATIVE, metavar="W")
    lr: float = flag("training", 0.0, "peak learning rate (default: chosen for fine-tuning, LoRA, DPO, rewards or from "
                     "scratch)",
                     type=POSITIVE, metavar="RATE")
    schedule: str = flag("training", "cosine", "how the rate falls after the warm-up", choices=["cosine", "linear"])
    min_lr: float | None = flag("training", None, "where the schedule ends (default: --lr / 10)",
                                type=NON_NEGATIVE, metavar="RATE")
    warmup_steps: int | None = flag("training", None, "steps of linear warm-up (default: a tenth of the run, "
                                    "at most 100)", type=WHOLE)
    betas: tuple[float, float] = flag("training", (0.9, 0.95), "of AdamW", type=FRACTION, nargs=2, metavar=("B1", "B2"))
    momentum: float = flag("training", 0.95, "of Muon", type=FRACTION, metavar="M")
    muon_beta2: float = flag("training", 0.0, "use the adaptive Muon, with this decay of its squares; 0 for off",
                             type=FRACTION, metavar="B")
    weight_decay: float = flag("training", 0.1, "on matrices, not on vectors", type=NON_NEGATIVE, metavar="D")
    grad_clip: float = flag("training", 1.0, "largest gradient norm, 0 for off", type=NON_NEGATIVE, metavar="NORM")

    device: str = flag("hardware", "auto", "what to compute on", choices=["auto", "cuda", "mps", "cpu"], resume=PER_PC)
    precision: str = flag("hardware", "auto", "for arithmetic; what trains stays fp32 without --lean",
                          choices=["auto", "fp32", "bf16", "fp16"], resume=SILENT)
    micro_batch_size: int | None = flag("hardware", None, "rows that a rank computes at once (default: auto)",
                                        type=count_or_auto, metavar="auto|N", resume=PER_PC)
    shares: str = flag("hardware", "auto", "how each batch is divided between the ranks", metavar="auto|equal|3,1",
                       resume=SILENT)
    memory_gb: float | tuple[float, ...] | None = flag(
        "hardware", None, "memory that a rank may use, in GiB: one number, or one for each (default: what is free)",
        type=lambda text: gigabytes(text) if "," in text else POSITIVE(text), metavar="GB|22,10", resume=PER_PC)
    cards: tuple[float, ...] = flag("hardware", (), "only plan, for these CUDA cards: names, or sizes in GB "
                                    "(default: off)", type=names_or_sizes, metavar="3090,12", resume=PER_PC)
    no_compile: bool = flag("hardware", False, "never use torch.compile", resume=PER_PC)
    timeout: float = flag("hardware", 300.0, "how long a rank may be silent", type=SECONDS, metavar="SECONDS",
                          resume=PER_PC)

    shard: str = flag("splitting the model", "none", "divide the optimizer's state, or the whole model, between the "
                      "ranks; none also keeps the planner from splitting it (default: the planner's choice)",
                      choices=["none", "optimizer", "model"], technique="shard", resume=SILENT)
    offload: bool = flag("splitting the model", False, "with --shard model, keep it in host memory", resume=SILENT)
    pipeline: int | None = flag("splitting the model", None, "give each rank a run of layers (default: off)",
                                type=COUNT, metavar="STAGES", technique="pipeline", resume=SILENT)
    pipeline_layers: tuple[int, ...] = flag("splitting the model", (), "the layers of each stage (default: balanced "
                                            "by work, speed and memory)", type=COUNT, nargs="+", resume=SILENT)

    backend: str = flag("communication", "auto", "what carries the gradients; auto is NCCL with a GPU for each rank",
                        choices=["auto", "gloo"], resume=PER_PC)
    trusted_network: bool = flag("communication", False, "connect PCs directly, with no encryption or authentication",
                                 resume=PER_PC)
    bucket_mb: float = flag("communication", 25.0, "gradients travel in buckets of this size",
                            type=POSITIVE, metavar="MB", resume=SILENT)
    compress: str = flag("communication", "none", "send smaller gradients; changes the result",
                         choices=["none", "fp16", "bf16", "powersgd"], technique="compress")
    powersgd_rank: int = flag("communication", 8, "higher sends more and loses less", type=COUNT)
    local_steps: int | None = flag("communication", None, "workers train alone for H steps between messages; "
                                   "changes the result (default: off)", type=COUNT, metavar="H",
                                   technique="local_steps")
    outer_lr: float | None = flag("communication", None, f"with --local-steps (default: {OUTER_LR})",
                                  type=POSITIVE, metavar="RATE")
    outer_momentum: float | None = flag("communication", None, f"with --local-steps (default: {OUTER_MOMENTUM}, or 0 "
                                        "if federated with sgd)", type=FRACTION, metavar="M")
    outer_optimizer: str = flag("communication", "sgd", "muon suits clients whose data differ", choices=["sgd", "muon"])
    outer_bits: int = flag("communication", 16, "send each number of a round's change in this many bits", type=int,
                           choices=[1, 2, 4, 16])
    federated: bool = flag("communication", False, "each worker of --local-steps reads only its own --data, in "
                           "which {client} stands for its number", resume=FIXED)
    secure_sum: bool = flag("communication", False, "mask each client's update, so that only their sum can be read "
                            "(default: between PCs)")
    no_secure_sum: bool = flag("communication", False, "let clients on other PCs read each other's updates")

    epsilon: float | None = flag("privacy", None, "train with differential privacy, within this budget (default: off)",
                                 type=POSITIVE, metavar="E")
    noise_multiplier: float | None = flag("privacy", None, "or with this much noise, and report epsilon (default: off)",
                                          type=POSITIVE, metavar="S")
    delta: float | None = flag("privacy", None, "the chance that epsilon does not hold (default: 1e-5, and at most "
                               "0.1 / documents)", type=POSITIVE, metavar="D")
    per_example_clip: float = flag("privacy", 1.0, "largest norm of one document's gradient", type=POSITIVE,
                                   metavar="NORM")

    out: str = flag("the run", "", "the run's folder (default: runs/<model>-<data>)", metavar="DIR", resume=PER_PC,
                    path=True)
    resume: str | None = flag("the run", None, "go on with the run in this folder, with its own flags and any that are "
                              "given (default: off)", metavar="DIR", resume=PER_PC)
    log_every: int | None = flag("the run", None, "steps between log rows (default: every step in metrics.jsonl, "
                                 "every 10 s in plain output)", type=COUNT, resume=SILENT)
    eval_every: int | None = flag("the run", None, "steps between evaluations (default: a tenth of the run, "
                                  "at least 50)", type=COUNT, resume=SILENT)
    samples: int | str | None = flag("the run", None, "held-out prompts that the model answers at each evaluation, 0 "
                                     "for none (default: 4, or all of --prompts)", type=or_word("all", WHOLE),
                                     metavar="N|all", resume=SILENT)
    prompts: str | None = flag("the run", None, "answer this file's lines instead (default: off)", metavar="FILE",
                               resume=PER_PC, path=True)
    save_every: int | None = flag("the run", None, "steps between checkpoints (default: every 5 minutes)", type=COUNT,
                                  resume=SILENT)
    stop_after: int | None = flag("the run", None, "save and pause after this step (default: never)",
                                  type=COUNT, metavar="STEP", resume=SILENT)
    early_stop: int | None = flag("the run", None, "finish after N evaluations in a row without a lower validation "
                                  "loss (default: never)", type=COUNT)
    overwrite: bool = flag("the run", False, "start anew in --out, unless this command began the unfinished run "
                           "there", resume=PER_PC)
    eval_only: bool = flag("the run", False, "only score --val-data or --data, with the run in --out or else with "
                           "--model", resume=SILENT)
    dry_run: bool = flag("the run", False, "only print the plan: data, memory, disk, traffic and time", resume=SILENT)
    show_rows: int | None = flag("the run", None, "only print the first N rows, with their targets in [[ ]] "
                                 "(default: off)", type=COUNT, resume=SILENT)
    skip_merge: bool = flag("the run", False, "with --lora, write adapter/ and no model/", resume=PER_PC)
    tensorboard: bool = flag("the run", False, "also log to OUT/tensorboard", resume=PER_PC)
    # fmt: on

    # The flags as they stood in the command, even those that have their usual value. No part of the run's settings.
    typed: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        check(self)

    def end_of_round(self, step: int) -> int:
        """The first step from this one on at which the run can pause or end. Local steps finish their round."""
        round_length = self.local_steps or 1
        return min(self.max_steps, math.ceil(step / round_length) * round_length)

    @property
    def last_step(self) -> int:
        """The step after which this command ends."""
        return 0 if self.eval_only else self.end_of_round(self.stop_after or self.max_steps)

    @property
    def finds_its_length(self) -> bool:
        return self.epochs == "auto" and not self.eval_only

    @property
    def objective(self) -> str | None:
        """The class in objectives/ that the flags choose."""
        if self.teacher == SELF:
            return "self_teaching.SelfTeaching"
        return next((objective_flags()[name] for name in self.given(objective_flags())), None)

    @property
    def prompt_reader(self) -> PromptReader | None:
        """How the data is read, if it is prompts to which the model writes its own replies."""
        if self.teacher == SELF:
            return PromptReader(for_a_teacher=True, system_file=self.teacher_system, students_system=self.system)
        return PromptReader() if self.reward else None

    @property
    def other_models(self) -> list[str]:
        """The models that the run reads beside --model, and so must not replace."""
        return [self.teacher] if self.teacher and self.teacher != SELF else []

    def given(self, names: Iterable[str]) -> list[str]:
        """Those of these flags that do not have their default."""
        return [name for name in names if getattr(self, name) != getattr(Config, name)]

    @property
    def typed_flags(self) -> dict[str, Any]:
        """The flags that give this Config when they are typed."""
        flags = {name: getattr(self, name) for name in (*self.given(flag_defaults()), *self.typed)}
        flags |= {name: self.typed[name] for name in command_line.adapted_to_the_rank(self.typed)}
        return {name: value for name, value in flags.items() if value is not None}

    @property
    def forbids_a_split(self) -> bool:
        """The default of --shard leaves the choice to the planner. Only a `none` that was typed does not."""
        return self.typed.get("shard") == "none"

    @property
    def technique(self) -> str | None:
        """The file in techniques/ that the flags choose. Federation builds on local steps, and on privacy."""
        if self.federated or self.private:
            return "federated" if self.federated else "privacy"
        return next((name for flag, name in technique_flags().items() if spelling(flag) in self.exclusive_flags), None)

    @property
    def private(self) -> bool:
        return bool(self.epsilon or self.noise_multiplier)

    @property
    def exclusive_flags(self) -> list[str]:
        """The flags given that choose a technique. Each replaces DDP's all-reduce in its own way."""
        return [spelling(name) for name in self.given(technique_flags())]

    @property
    def objective_flags(self) -> list[str]:
        """The flags given that choose what is learnt."""
        return [spelling(name) for name in self.given(objective_flags())]

    @property
    def allows_muon(self) -> bool:
        """Whether the other flags go with Muon. It needs whole matrices, and --lean is a form of AdamW."""
        return self.shard != "model" and not self.lean

    @property
    def low_bandwidth(self) -> bool:
        """Whether the run saves bandwidth, as local steps do."""
        return bool(self.local_steps)

    @property
    def pools_cards(self) -> bool:
        """Whether more cards may hold a model that is too large, by the user's split or by the planner's."""
        return self.shard != "none" or bool(self.pipeline) or not (self.technique or self.forbids_a_split)

    @property
    def collective_timeout(self) -> timedelta:
        """A rank may wait in an all-reduce for another's whole step, so gradients get a longer time-out."""
        return timedelta(seconds=self.timeout + 1800)

    @property
    def folder(self) -> Path:
        return command_line.run_folder(self.out, self.model, self.data)


def technique_flags() -> dict[str, str]:
    return {item.name: item.metadata["technique"] for item in fields(Config) if "technique" in item.metadata}


def objective_flags() -> dict[str, str]:
    return {item.name: item.metadata["objective"] for item in fields(Config) if "objective" in item.metadata}


def flags_that_are(*rules: Resume) -> tuple[str, ...]:
    """The names of the flags that have one of these rules on resume."""
    return tuple(item.name for item in fields(Config) if item.metadata.get("resume") in rules)


def flag_defaults() -> dict[str, Any]:
    return {item.name: item.default for item in fields(Config) if item.metadata}


def path_flags() -> list[str]:
    return [item.name for item in fields(Config) if item.metadata.get("path")]


def make_parser() -> Parser:
    return parser_for(Config, "Train a language model on the GPUs you have.", ADVANCED)


def parse(argv: Sequence[str]) -> Config:
    typed = command_line.typed(argv, make_parser(), flag_defaults(), path_flags())
    return Config(**command_line.with_implied(typed, flag_defaults()), typed=typed)

"""When no plan keeps the result and fits: what is in the way, and the nearest command that does fit."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from config import Config, spelling
from errors import UserError
from flags import flag_file
from planning import search
from planning.choice import Request
from planning.model_profile import Profiler
from planning.peak_memory import disk_bytes
from planning.records import ModelProfile, Team
from planning.search import Plan
from planning.technique_choice import technique_for
from running import run_folder
from running.summary import IN_A_CHECKOUT, ROOT
from system import console, launcher

Values = dict[str, Any]  # flags, by their names in Config
LENGTHS = (8192, 4096, 2048, 1024, 512, 256, 128)
OF_THE_HARDWARE = ("micro_batch_size", "shard", "offload", "pipeline", "pipeline_layers", "shares")


@dataclass(frozen=True)
class Advice:
    words: str
    command: str = ""
    plan: Plan | None = None  # that the command would take


def _changes(
    cfg: Config, profile: ModelProfile, kind: str, scores_a_run: bool, shortest: int
) -> Iterator[tuple[Values, ModelProfile]]:
    """Yield ever larger changes to the flags, each with a rough profile. All but --lean build on the one before."""
    values: Values = {}
    for names in (OF_THE_HARDWARE[:1], OF_THE_HARDWARE[1:]):
        typed = {*cfg.given(names), *["shard"] * (cfg.forbids_a_split and "shard" in names)}
        if given := [name for name in names if name in typed and getattr(cfg, name) != "equal"]:
            values = values | {name: getattr(Config, name) for name in given}
            yield values, profile
    if kind == "cuda" and cfg.precision == "fp32":
        halved: Values = {"bytes_per_number": 2, "frozen_bytes": 2, "saved_per_row": profile.saved_per_row // 2}
        values, profile = values | {"precision": "auto"}, replace(profile, **halved)
        yield values, profile
    if cfg.size and cfg.optimizer == "muon" and not scores_a_run:  # which rules out --shard model and --lean
        values, profile = values | {"optimizer": "adamw"}, replace(profile, muon=0)
        yield values, profile
    if profile.bf16 and kind == "cuda" and not (cfg.lean or cfg.lora or scores_a_run):
        with suppress(UserError):  # Config knows what combines
            with_flags(cfg, values | {"lean": True})
            lean = values | {"lean": True}, replace(profile, trained_bytes=2, saved_once=0)
            yield lean
            values, profile = lean if cfg.from_scratch else (values, profile)
    if not (cfg.from_scratch or scores_a_run):
        rank, may_change = cfg.lora or 16, cfg.base == cfg.model  # an adapter keeps its rank and its layers
        if not cfg.lora:
            values = values | {"lora": rank} | ({"lean": False} if cfg.lean else {})
            profile = with_adapters(profile, rank * profile.lora_sides, lora=False)
            yield values, profile
        if not cfg.quantize:
            values = values | {"quantize": "4bit"}
            yield values, profile
        if may_change and {"auto", "all"} & set(cfg.lora_targets) and profile.attention_sides:
            values = values | {"lora_targets": ("attention",)}
            profile = with_adapters(profile, rank * profile.attention_sides, lora=True)
            yield values, profile
        if may_change and rank > 8:
            values, profile = values | {"lora": 8}, with_adapters(profile, profile.trainable * 8 // rank, True)
            yield values, profile
    if cfg.prompt_reader:  # a shorter row would cut the replies short in silence
        prompt = max(shortest, profile.length - cfg.reply_tokens)
        for tokens in (n for n in LENGTHS if prompt + n < profile.length):
            yield values | {"reply_tokens": tokens, "seq_len": prompt + tokens}, profile.at_length(prompt + tokens)
        return
    lengths = sorted({max(length, shortest) for length in LENGTHS}, reverse=True)  # a reply is never cut
    for length in (n for n in lengths if n * profile.texts_in_a_row < profile.length):
        yield values | {"seq_len": length}, profile.at_length(length * profile.texts_in_a_row)


def with_adapters(profile: ModelProfile, adapters: int, lora: bool) -> ModelProfile:
    """A rough profile with so many parameters in adapters. `lora` is whether it has adapters already."""
    base = profile.parameters - (profile.trainable if lora else 0)
    table = profile.frozen_embedding if lora else 0 if profile.tied else profile.vocab * profile.width
    frozen: Values = {"muon": 0, "saved_once": 0, "trained_bytes": 4, "frozen_embedding": table}
    can_stream = profile.can_stream or not lora
    return replace(profile, parameters=base + adapters, trainable=adapters, can_stream=can_stream, **frozen)


def with_flags(cfg: Config, values: Values) -> Config:
    """The Config of another command, which has these flags in place of the user's."""
    return replace(cfg, **values, typed={name: value for name, value in cfg.typed.items() if name not in values})


def _dropped(values: Values) -> list[str]:
    """The flags that go back to their default. --optimizer adamw must be typed, or --size would choose Muon again."""
    return [name for name, value in values.items() if value == getattr(Config, name) and name != "optimizer"]


def in_words(values: Values) -> str:
    dropped = _dropped(values)
    added = " ".join(flag_file.words_of({name: value for name, value in values.items() if name not in dropped}))
    without = " ".join(map(spelling, dropped))
    return " and ".join(filter(None, [added and f"with {added}", without and f"without {without}"]))


def _program() -> list[str]:
    """How this rank was started, as a user would type it."""
    if (own := os.environ.get(launcher.OWN_FLAGS)) is not None:
        return [*(["bash", console.nearby(ROOT / "launch.sh")] if IN_A_CHECKOUT else ["hometrain"]), *own.split()]
    script, env = console.nearby(sys.argv[0]), os.environ
    if "RANK" not in env:
        return [console.python(), script]
    torchrun = "torchrun" if console.python() == "python" else str(Path(console.python()).with_name("torchrun"))
    words = [torchrun, f"--nproc_per_node={env.get('LOCAL_WORLD_SIZE', 1)}"]
    if not launcher.one_pc():
        words += [f"--nnodes={env.get('GROUP_WORLD_SIZE', 1)}", f"--node_rank={launcher.pc()}"]
        words += [f"--master_addr={env.get('MASTER_ADDR')}", f"--master_port={env.get('MASTER_PORT')}"]
    return [*words, script]


def command(flags: Values) -> str:
    implied = ("resume", "dry_run", "device") if "cards" in flags else ("resume",)
    flags = {name: value for name, value in flags.items() if name not in implied}
    return console.command(*_program(), *flag_file.words_of(flags))


def _about_the_host(plans: list[Plan]) -> str:
    lacking = min((plan.host_shortfall for plan in plans), default=0)
    return f"the cards would hold it with {console.size(lacking)} more of free host memory" if lacking else ""


def advise(asked: Config, request: Request, team: Team, profiler: Profiler, resumes: bool = False) -> Advice:
    """Find the smallest change that fits. `asked` has the flags as typed, from which the new command is written."""
    cfg = request.technique.cfg

    def plans_with(values: Values, profile: ModelProfile) -> list[Plan]:
        try:
            technique = technique_for(with_flags(cfg, values))
        except UserError:  # these flags do not combine
            return []
        return [plan for plan in search.all_plans(technique, profile, team) if not request.obstacle(plan)]

    host, furthest = _about_the_host(plans_with({}, request.profile)), "in any way that keeps the result"
    found: list[Plan] = []
    kind, trains = team.budgets[0].kind, request.profile.trains
    scores_a_run = resumes and not trains  # then the model must stay as that run has it
    for values, profile in _changes(cfg, request.profile, kind, scores_a_run, profiler.rows.shortest):
        found, furthest = plans_with(values, profile), f"even {in_words(values)}"
        if _best(found) and values.keys() - OF_THE_HARDWARE:
            with suppress(UserError):  # without peft, the rough profile has to do
                exact = profiler.measure(with_flags(cfg, values))
                found = plans_with(values, profile := exact.compiled() if profile.derived.compiled else exact)
        if plan := _best(found):
            for names in (OF_THE_HARDWARE[1:], OF_THE_HARDWARE[:1]):  # the user's own stay if they can
                fewer = {name: value for name, value in values.items() if name not in names}
                if fewer != values and (kept := _best(plans_with(fewer, profile))):
                    values, plan = fewer, kept
            fix = _with_command(asked, values, plan, resumes and trains)
            return replace(fix, words=f"{host}; or {fix.words}") if host else fix
    last = _about_the_host(found) or "try a smaller model" + (", or a larger --memory-gb" if cfg.memory_gb else "")
    return Advice(f"{host}; as it is, it does not fit {furthest}" if host else f"it does not fit {furthest}; {last}")


def _best(plans: list[Plan]) -> Plan | None:
    return min((plan for plan in plans if not plan.host_shortfall), key=lambda plan: plan.cost, default=None)


def _with_command(asked: Config, values: Values, plan: Plan, resumes: bool) -> Advice:
    words, technique, cfg = f"it would fit {in_words(values)}", plan.technique, plan.technique.cfg
    if values.keys() - OF_THE_HARDWARE:
        words += ", which changes the result"
        values = values | ({"out": f"{cfg.folder}-smaller"} if resumes else {})  # so it is another run
    on_disk = run_folder.disk_needed(technique, *disk_bytes(technique, plan.loads[0].profile, len(plan.team.workers)))
    if cfg.lora and not cfg.skip_merge and on_disk > run_folder.disk_free(cfg.folder):
        words, values = f"{words}, and --skip-merge spares the disk", values | {"skip_merge": True}
        plan = replace(plan, technique=technique_for(with_flags(cfg, {"skip_merge": True})))
    flags = {name: value for name, value in (asked.typed_flags | values).items() if name not in _dropped(values)}
    return Advice(words, "" if technique.own_data else command(flags), plan)  # each client has its own command

"""When no way keeps the result and fits: what is in the way, and the nearest command that does fit."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from config import Config, spelling
from errors import UserError
from planning import memory_plan, ways
from planning.estimate import Team
from planning.records import ModelProfile
from planning.technique_choice import technique_for
from planning.ways import Way
from reading import flag_file
from running import disk_space
from running.summary import IN_A_CHECKOUT, ROOT
from system import console, launcher

Values = dict[str, Any]  # flags, by their names in Config
LENGTHS = (8192, 4096, 2048, 1024, 512, 256, 128)
OF_THE_HARDWARE = ("micro_batch_size", "shard", "offload", "pipeline", "pipeline_layers", "shares")


@dataclass(frozen=True)
class Advice:
    words: str
    command: str = ""
    way: Way | None = None  # that the command would take


def _changes(cfg: Config, needs: ModelProfile, kind: str, scores_a_run: bool) -> Iterator[tuple[Values, ModelProfile]]:
    """Ever further from the run as it is, each with a rough profile. All but --lean build on the one before."""
    values: Values = {}
    for names in (OF_THE_HARDWARE[:1], OF_THE_HARDWARE[1:]):
        if given := [name for name in cfg.given(names) if getattr(cfg, name) != "equal"]:
            values = values | {name: getattr(Config, name) for name in given}
            yield values, needs
    if kind == "cuda" and cfg.precision == "fp32":
        halved: Values = {"bytes_per_number": 2, "frozen_bytes": 2, "saved_per_row": needs.saved_per_row // 2}
        values, needs = values | {"precision": "auto"}, replace(needs, **halved)
        yield values, needs
    if cfg.size and cfg.optimizer == "muon" and not scores_a_run:  # which rules out --shard model and --lean
        values, needs = values | {"optimizer": "adamw"}, replace(needs, muon=0)
        yield values, needs
    if needs.bf16 and kind == "cuda" and not (cfg.lean or cfg.lora or scores_a_run):
        with suppress(UserError):  # Config knows what combines
            replace(cfg, **values, lean=True)
            lean = values | {"lean": True}, replace(needs, trained_bytes=2, saved_once=0)
            yield lean
            values, needs = lean if cfg.from_scratch else (values, needs)
    if not (cfg.from_scratch or scores_a_run):
        rank, may_change = cfg.lora or 16, cfg.base == cfg.model  # an adapter keeps its rank and its layers
        if not cfg.lora:
            values = values | {"lora": rank} | ({"lean": False} if cfg.lean else {})
            needs = memory_plan.with_adapters(needs, rank * needs.lora_sides, lora=False)
            yield values, needs
        if not cfg.quantize:
            values = values | {"quantize": "4bit"}
            yield values, needs
        if may_change and {"auto", "all"} & set(cfg.lora_targets) and needs.attention_sides:
            values = values | {"lora_targets": ("attention",)}
            needs = memory_plan.with_adapters(needs, rank * needs.attention_sides, lora=True)
            yield values, needs
        if may_change and rank > 8:
            values, needs = values | {"lora": 8}, memory_plan.with_adapters(needs, needs.trainable * 8 // rank, True)
            yield values, needs
    for length in (n for n in LENGTHS if n * needs.texts_in_a_row < needs.length):
        yield values | {"seq_len": length}, needs.at_length(length * needs.texts_in_a_row)


def _dropped(values: Values) -> list[str]:
    """A flag with its default is left out of a command, except that --size would then choose Muon again."""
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


def _about_the_host(found: list[Way]) -> str:
    lacking = min((way.host_shortfall for way in found), default=0)
    return f"the cards would hold it with {console.size(lacking)} more of free host memory" if lacking else ""


def advise(
    asked: Config,
    cfg: Config,
    needs: ModelProfile,
    team: Team,
    profile: Callable[[Config], ModelProfile],
    allowed: Callable[[Way], bool],
    resumes: bool = False,
) -> Advice:
    """`asked` is the flags as they were typed and `cfg` as they were completed. `profile` measures for other flags."""

    def candidates(settings: Config, facts: ModelProfile) -> list[Way]:
        shorter = replace(team, usual_length=min(team.usual_length, facts.length))
        return list(filter(allowed, ways.fitting_the_devices(technique_for(settings), facts, shorter)))

    host, furthest = _about_the_host(candidates(cfg, needs)), "in any way that keeps the result"
    found: list[Way] = []
    for values, facts in _changes(cfg, needs, team.rooms[0].kind, resumes and cfg.eval_only):
        try:
            found = candidates(replace(cfg, **values), facts)
        except UserError:  # these flags do not combine
            continue
        if _best(found) and values.keys() - OF_THE_HARDWARE:
            with suppress(UserError):  # without peft, the rough profile has to do
                found = candidates(replace(cfg, **values), facts := profile(replace(cfg, **values)))
        furthest = f"even {in_words(values)}"
        if way := _best(found):
            for names in (OF_THE_HARDWARE[1:], OF_THE_HARDWARE[:1]):  # the user's own stay if they can
                fewer = {name: value for name, value in values.items() if name not in names}
                with suppress(UserError):
                    if fewer != values and (kept := _best(candidates(replace(cfg, **fewer), facts))):
                        values, way = fewer, kept
            fix = _with_command(asked, values, way, resumes and not cfg.eval_only)
            return replace(fix, words=f"{host}; or {fix.words}") if host else fix
    last = _about_the_host(found) or "try a smaller model" + (", or a larger --memory-gb" if cfg.memory_gb else "")
    return Advice(f"{host}; as it is, it does not fit {furthest}" if host else f"it does not fit {furthest}; {last}")


def _best(found: list[Way]) -> Way | None:
    return min((way for way in found if not way.host_shortfall), key=ways.weight, default=None)


def _with_command(asked: Config, values: Values, way: Way, resumes: bool) -> Advice:
    words, cfg = f"it would fit {in_words(values)}", way.technique.cfg
    if values.keys() - OF_THE_HARDWARE:
        words += ", which changes the result"
        values = values | ({"out": f"{cfg.folder}-smaller"} if resumes else {})  # so it is another run
    if cfg.lora and not cfg.skip_merge and _fills_the_disk(way):
        words, values = f"{words}, and --skip-merge spares the disk", values | {"skip_merge": True}
        way = replace(way, technique=technique_for(replace(cfg, skip_merge=True)))
    flags = {name: value for name, value in (asked.typed_flags | values).items() if name not in _dropped(values)}
    line = "" if way.technique.own_data else command(flags)  # each client has its own
    return Advice(words, line, way)


def _fills_the_disk(way: Way) -> bool:
    sizes = memory_plan.disk_bytes(way.technique, way.loads[0].needs, len(way.team.workers))
    return disk_space.needed(way.technique, *sizes) > disk_space.free(way.technique.cfg.folder)

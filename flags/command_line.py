"""From the words of a command to the values of its flags. config.py says which flags there are."""

import os
import re
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from errors import UserError
from flags import flag_file, run_flags
from flags.arguments import Parser
from flags.checks import BUILT_IN
from flags.run_flags import CLIENT
from reading.adapters import adapter_settings
from system import launcher

OPEN_NETWORK = (
    "anybody on the network could read the traffic or take part; give launch.sh --nnodes and no --node-rank, for a "
    "code that the other PCs join with, or in a tunnel or on a private link add --trusted-network on every PC"
)


def this_client() -> str:
    """What {client} stands for in this rank's paths."""
    return str(launcher.client(int(os.environ.get("RANK", "0"))))


def typed(argv: Sequence[str], parser: Parser, defaults: Mapping[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """The flags in these words, in their @FILEs, and in the run that --resume names. No default is among them."""
    unset = object()

    def read(words: list[str]) -> dict[str, Any]:
        found = parser.parse_args(words, Namespace(**dict.fromkeys(defaults, unset)))
        return frozen({name: value for name, value in vars(found).items() if value is not unset})

    flags = read(flag_file.expand(list(map(str, argv)), parser))
    if "resume" not in flags:
        return flags
    if "out" in flags:
        raise UserError("--resume and --out both name the run's folder; to repeat a run, give @RUN/flags.txt --out NEW")
    folder = Path(os.path.expanduser(flags["resume"].replace(CLIENT, this_client())))
    return read(run_flags.to_resume(folder, flags, defaults, paths)) | flags


def frozen(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Lists, as argparse and JSON give them, become tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}


def run_folder(out: str, model: str, data: Sequence[str]) -> Path:
    """--out, or else a folder that is named after the model and the data."""
    if out:
        return Path(out).expanduser()
    model = "new" if model == BUILT_IN else Path(os.path.abspath(model)).name
    name = Path(os.path.abspath(data[0])).name.split(".")[0].replace(CLIENT, "N") if data else "demo"
    return Path("runs") / re.sub(r"[^\w.-]+", "_", f"{model}-{name or 'data'}")


def with_implied(typed: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The values of all flags for this rank, with those that follow from others."""
    values = {**defaults, **({"model": BUILT_IN} if typed.get("size") else {}), **typed}
    if os.environ.get("GROUP_WORLD_SIZE", "1") != "1" and not (launcher.has_agent() or values["trusted_network"]):
        raise UserError(f"with torchrun across PCs, {OPEN_NETWORK}")
    if values["eval_only"] and not values["data"]:
        values["data"] = values["val_data"]  # there is nothing to train on, and this is no demo
    values["dry_run"] |= bool(values["show_rows"] or values["cards"])  # they train nothing, and write nothing
    values["device"] = "cpu" if values["cards"] else values["device"]  # and --cards needs no card
    values["prompts"] = None if values["samples"] == 0 else values["prompts"]  # so the file may have gone
    if adapter := adapter_settings(values["model"]):
        names_layers = {"auto", "all"}.isdisjoint(values["lora_targets"])
        if values["lora"] not in (None, adapter["r"]) or values["lora_alpha"] or names_layers:
            raise UserError(f"the adapter in {values['model']} keeps its rank, alpha and layers; drop the --lora flags")
        values["lora"] = adapter["r"]
    ranks = int(os.environ.get("WORLD_SIZE", "0"))
    if launcher.elastic() and values["pipeline"] and ranks % values["pipeline"]:  # a stage for each card that is here
        values |= {"pipeline": ranks if ranks > 1 else None, "pipeline_layers": ()}
    folder = run_folder(values["out"], values["model"], values["data"])
    if values["eval_only"] and "model" in typed and not values["out"] and (folder / "checkpoints").exists():
        values["out"] = f"{folder}-score"  # a run has the default folder, and was not asked for
    return values | _of_this_client(values) if values["federated"] else values


def adapted_to_the_rank(typed: Mapping[str, Any]) -> set[str]:
    """The typed flags that with_implied may have changed for this rank alone."""
    names = ["pipeline", "pipeline_layers"] * launcher.elastic() + ["data", "val_data", "out"] * ("federated" in typed)
    return typed.keys() & names


def _of_this_client(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A client is one PC, or one rank if there is only one PC. Those keep their files under client 0's folder."""
    one_pc, number = launcher.one_pc(), this_client()
    shared = [path for path in flags["data"] if CLIENT not in path]
    private = flags["epsilon"] or flags["noise_multiplier"]
    if private and shared and one_pc and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            f"on one PC every rank is a client, and each would spend its own budget on {shared[0]}; "
            f"put {CLIENT} in the path, or use --nproc-per-node 1"
        )
    folder = run_folder(flags["out"], flags["model"], flags["data"])
    folder = folder / f"client-{number}" if one_pc and number != "0" and CLIENT not in flags["out"] else folder
    paths = {name: tuple(path.replace(CLIENT, number) for path in flags[name]) for name in ("data", "val_data")}
    return paths | {"out": str(folder).replace(CLIENT, number)}

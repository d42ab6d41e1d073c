"""From the words of a command to the values of its flags. config.py says which flags there are."""

import os
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from errors import UserError
from reading import flag_file, run_flags
from reading.adapters import adapter_settings
from system import launcher
from system.arguments import Parser


def this_client() -> str:
    """What {client} stands for in this rank's paths."""
    return str(launcher.client(int(os.environ.get("RANK", "0"))))


def typed(argv: Sequence[str], parser: Parser, defaults: Mapping[str, Any], paths: Collection[str]) -> dict[str, Any]:
    """The flags in these words, in their @FILEs, and in the run that --resume names. No default is among them."""
    unset = object()

    def read(words: list[str]) -> dict[str, Any]:
        found = parser.parse_args(words, Namespace(**dict.fromkeys(defaults, unset)))
        return {name: _frozen(value) for name, value in vars(found).items() if value is not unset}

    flags = read(flag_file.expand(list(map(str, argv)), parser))
    if "resume" not in flags:
        return flags
    if "out" in flags:
        raise UserError("--resume and --out both name the run's folder; to repeat a run, give @RUN/flags.txt --out NEW")
    folder = Path(os.path.expanduser(flags["resume"].replace(run_flags.CLIENT, this_client())))
    return read(run_flags.to_resume(folder, flags, defaults, paths)) | flags


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def with_implied(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The values of all flags, with those that follow from others."""
    values = dict(flags)
    if values["eval_only"] and not values["data"]:
        values["data"] = values["val_data"]  # there is nothing to train on, and this is no demo
    values["dry_run"] |= bool(values["show_rows"] or values["cards"])  # they train nothing, and write nothing
    values["device"] = "cpu" if values["cards"] else values["device"]  # and --cards needs no card
    if adapter := adapter_settings(values["model"]):
        names_layers = {"auto", "all"}.isdisjoint(values["lora_targets"])
        if values["lora"] not in (None, adapter["r"]) or values["lora_alpha"] or names_layers:
            raise UserError(f"the adapter in {values['model']} keeps its rank, alpha and layers; drop the --lora flags")
        values["lora"] = adapter["r"]
    return values

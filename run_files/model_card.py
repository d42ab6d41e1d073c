"""README.md of an export, in the Hub's format. People upload it, so its only names are those of models on the Hub."""

import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData
from huggingface_hub.repocard import metadata_load

from config import Config, flags_that_are
from flags import flag_file, run_flags
from flags.arguments import Resume
from flags.checks import SELF
from reading.upgrade import record_of
from run_files import base_files, measures, metrics_log
from run_files.base_files import BASES_CARD, CARD
from run_files.origin import LOCAL, Origin
from run_files.stored_run import Trained
from system import console

_LICENCE = ("license", "license_name", "license_link")
_FLAGS = [*flags_that_are(Resume.FIXED, Resume.ANNOUNCED), "epochs", "val_fraction", "clean"]  # they decide the result
# The flags whose words are ours or the model's. Any other's are the user's own, and may be a name or a path.
_OF_OUR_WORDS = {item.name for item in fields(Config) if "choices" in item.metadata} | {"epochs", "lora_targets"}


def write(aside: Path, name: str, trained: Trained, step: int) -> None:
    """Write the card of the export with that name, such as best-adapter."""
    run, origin, files = trained.run, trained.origin, base_files.of(trained.spec, trained.run, "base")
    settings = record_of(run).get("settings") or trained.settings  # this command may have trained nothing
    private = bool(settings.get("epsilon") or settings.get("noise_multiplier"))
    measure, metric = measures.of_settings(settings), _metric(settings)
    scores = {} if private else {at: measure.from_loss(loss) for at, loss in metrics_log.evaluations(run)}
    is_adapter, licence = name.endswith("adapter"), _licence(files)
    header = _metadata(origin, is_adapter, licence, scores.get(step) if metric == "cross-entropy" else None)
    kind = "A LoRA adapter" if is_adapter else "A language model"
    which = f"step {step:,}"
    if name.startswith("best"):
        which += f", which had the {measure.at_best} {measure.held_out}"
    parts = [f"# {kind}", f"It was trained with hometrain. These are the weights of {which}."]
    parts += ["## Base", _bases(origin, settings, licence, (aside / BASES_CARD).exists())]
    parts += ["## Data", _data(origin, settings, private), "## Flags", _flags(settings)]
    if since := run_flags.recorded_since(run):
        parts.append(f"Up to step {since:,}, the run had another length or other settings.")
    if step in scores:
        rows = [f"| {at:,} | {scores[at]:.4f} |" for at in (0, step) if at in scores]
        table = "\n".join([f"| step | {metric} on held-out data |", "|---|---|", *rows])
        parts += ["## Scores", table, "No benchmark was run, and the scores of a base do not hold for this model."]
    (aside / CARD).write_text(f"---\n{header}\n---\n\n" + "\n\n".join(parts) + "\n", encoding="utf-8")


def _metric(settings: dict[str, Any]) -> str:
    if settings.get("reward"):
        return "mean reward"
    if settings.get("teacher") == SELF:
        return "distillation loss"
    return "DPO loss" if settings.get("dpo") else "cross-entropy"


def _code(text: object) -> str:
    """Text as a Markdown code span, in which nothing is taken for markup."""
    shown = console.printable(str(text))
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if "`" in shown else f"`{shown}`"


def _licence(files: list[Path]) -> dict[str, Any]:
    for card in (file for file in files if file.name == CARD):
        with suppress(OSError, ValueError, yaml.YAMLError):
            stated = metadata_load(card) or {}
            return {key: stated[key] for key in _LICENCE if stated.get(key)}
    return {}


def _metadata(origin: Origin, is_adapter: bool, licence: dict[str, Any], loss: float | None) -> str:
    # The Hub takes only its own names as a base, and an adapter fits only the very model that it was trained on.
    published = [each["name"] for each in origin.chain if each["revision"]]
    if is_adapter:
        published = [origin.base.name] if origin.base and origin.base.revision else []
    held_out: dict[str, Any] = {"dataset_type": "held-out", "dataset_name": "the run's held-out data"}
    scores = loss and [EvalResult("text-generation", metric_type="loss", metric_value=round(loss, 4), **held_out)]
    return ModelCardData(
        model_name="hometrain",
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        base_model=published[0] if published else None,
        base_model_relation=("adapter" if is_adapter else "finetune") if published else None,
        tags=["hometrain", *["lora"] * is_adapter],
        eval_results=scores or None,
        **licence,
    ).to_yaml(line_break="\n")


def _bases(origin: Origin, settings: dict[str, Any], licence: dict[str, Any], has_card: bool) -> str:
    def named(name: str, revision: str | None) -> str:
        return f"{_code(name)}, at revision {_code(revision)}" if revision else LOCAL

    chain = [f"{number}. {named(**each)}" for number, each in enumerate(origin.chain, 1)]
    parts = ["Each of these was trained from the next:" if chain[1:] else "It was trained from:", "\n".join(chain)]
    if not chain:
        parts = ["None: it began from random weights." if settings["from_scratch"] else "It is not on record."]
    if teacher := origin.models.get("teacher"):
        parts.append(f"Its teacher was {named(teacher.name, teacher.revision)}.")
    if chain:
        stated = licence.get("license_name") or licence.get("license")
        parts.append(f"The base's licence is {_code(stated)}." if stated else "The base's card states no licence.")
    if has_card:
        parts.append(f"The card of the nearest base on the Hub is in {BASES_CARD}.")
    return "\n\n".join(parts)


def _data(origin: Origin, settings: dict[str, Any], private: bool) -> str:
    if private or settings.get("federated"):
        return f"It is not listed, since the run was {'differentially private' if private else 'federated'}."
    if not settings["data"]:
        return "hometrain's demo text."
    size = sum(size for _, size in origin.data.get("data", {}).get("files", ()))
    return f"{f'It has {size:,} bytes. ' * bool(size)}Its names are left out, since they may be private."


def _flags(settings: dict[str, Any]) -> str:
    def is_told(name: str) -> bool:
        value, usual = settings.get(name), getattr(Config, name)
        value = tuple(value) if isinstance(value, list) else value
        is_numbers = all(isinstance(each, int | float) for each in (value if isinstance(value, tuple) else [value]))
        return value not in (None, usual) and (is_numbers or name in _OF_OUR_WORDS)

    told = {name: settings[name] for name in _FLAGS if is_told(name)}
    rounded = {name: f"{value:.10g}" if isinstance(value, float) else value for name, value in told.items()}
    return _code(console.command(*flag_file.words_of(rounded)))

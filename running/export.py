"""model/ and adapter/: ordinary Hugging Face folders, which load with no code of ours."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

import checkpoint
from config import Config
from job import Job
from model import LanguageModel
from reading.sources import RUN_MARKER
from running import base_files, dependents, integrity, merge, model_card, origin, run_folder, weight_files
from running.base_files import TRAINED_TOKENIZER
from running.merge import Trained
from system import console, memory
from system.storage import ours, remove_ours, replace_folder
from tokenizing import published

STEP = ".step"  # tells a model that is up to date from one that a kill left behind
LONG_MERGE = 10**9  # parameters


def exported_step(folder: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((folder / "model" / STEP).read_text())
    return None


def behind_its_run(folder: Path) -> tuple[int, int] | None:
    """The step of this model/ or adapter/, and that of its run's newest checkpoint, if a kill has left it behind."""
    run = folder.resolve().parent
    with suppress(OSError, ValueError):
        step, newest = int((folder / STEP).read_text()), run_folder.records(run).get("step", 0)
        if newest > step and (run / RUN_MARKER).exists():
            return step, newest
    return None


def is_written(cfg: Config, step: int) -> bool:
    """Is every folder of this step there, and whole?"""
    names = ["adapter"] * bool(cfg.lora) + ["model"] * (not cfg.skip_merge)
    if cfg.skip_merge and exported_step(cfg.folder) not in (None, step):
        return False
    return all(integrity.has_step(cfg.folder / name, STEP, step) for name in names)


def export(job: Job, model: LanguageModel, step: int) -> None:
    """Called on every rank, once the checkpoint of this step is written."""
    if job.ranks.rank == 0:
        write_folders(job, model.lm, step)


def write_folders(job: Job, lm: Any, step: int) -> None:
    folder = job.cfg.folder
    # No rank has all of a split model, but the checkpoint does.
    saved = folder / "checkpoints" / f"step-{step}" if not job.technique.whole_model else None
    write_from(job, lm, saved, step, folder / "model", folder / "adapter")


def write_from(
    job: Job | Trained, lm: Any, saved: Path | None, step: int, model: Path, adapter: Path, stamp: str = STEP
) -> None:
    """The trained weights come from the parts in `saved`, or else from `lm`. Only LoRA writes `adapter`."""
    cfg = job.cfg
    transformers.logging.disable_progress_bar()
    memory.tune_allocator(keep_freed=False)  # the steps are over, and their gaps fit no whole tensor
    memory.give_back_host_memory()
    if cfg.lora:
        _replace(job, adapter, step, stamp, partial(write_adapter, job, lm, saved))
        if cfg.skip_merge:
            dependents.keep_if_needed(model)
            return remove_ours(model)  # it would be of an earlier step
        if job.parameters > LONG_MERGE:
            console.say(f"{adapter} is safe; merging it into {model}, which Ctrl-C twice may cut short at no loss")
    write_model(job, lm, saved, step, model, adapter, stamp)


def _replace(job: Job | Trained, folder: Path, step: int, stamp: str, write: Callable[[Path], None]) -> None:
    """Every export says which step it is and what it was made from."""

    def write_all(aside: Path) -> None:
        write(aside)
        origin.write(job.origin, aside, folder)
        if model_card.CARD in ours(folder) or not (folder / model_card.CARD).exists():  # else the user has written one
            model_card.write(aside, folder.name, job.cfg, job.origin, step, base_files.of(job.cfg, "base"))
        (aside / stamp).write_text(str(step))
        dependents.keep_if_needed(folder)  # last, since another run may have begun from it in the meantime

    replace_folder(folder, write_all)


def write_model(
    job: Job | Trained, lm: Any, saved: Path | None, step: int, model: Path, adapter: Path, stamp: str
) -> None:
    cfg = job.cfg
    in_parts = bool(saved) and not cfg.lora and not (isinstance(job, Job) and job.technique.whole_model)

    def write(path: Path) -> None:
        with merge.on_its_base(job) as found:
            weights = merge.with_towers(found, merge.merged(found, adapter) if cfg.lora else merge.trained(lm, saved))
            # save_pretrained refuses sampling settings that many published models have, so they go round it.
            generation, weights.lm.generation_config = weights.lm.generation_config, transformers.GenerationConfig()
            weight_files.write(weights, path, checkpoint.PART_BYTES if in_parts else weight_files.LARGEST_FILE)
            weights.lm.generation_config = generation
        write_text_settings(job, generation, path)
        base_files.copy(cfg, path)
        if published.is_misread(job.tokenizer, path):
            console.warn(
                f"AutoTokenizer gives any {job.architecture.model_type} model that family's rules for text; "
                f"load the tokenizer in {model} with PreTrainedTokenizerFast"
            )

    _replace(job, model, step, stamp, write)


def write_adapter(job: Job | Trained, lm: Any, saved: Path | None, path: Path) -> None:
    if base := job.origin.base:  # an adapter that went on from another still names the base as that one did
        settings, named = lm.peft_config["default"], job.cfg.base
        settings.revision = base.revision
        is_still_there = not base.paths or os.path.realpath(named) == base.paths[0]
        settings.base_model_name_or_path = base.name if base.revision else named if is_still_there else base.paths[0]
    names = [name for name, _ in lm.named_parameters()]
    lm.save_pretrained(path, state_dict=saved and weights_in(saved, names), save_embedding_layers=False)
    write_text_settings(job, lm.generation_config, path)


def write_text_settings(job: Job | Trained, generation: Any, path: Path) -> None:
    """The tokenizer with the run's template, and where a reply ends."""
    if job.end_ids:  # generation should stop where the training turns did
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        generation.eos_token_id = sorted({*known, *job.end_ids, job.tokenizer.eos_token_id} - {None})
    generation.to_json_file(path / "generation_config.json")
    published.save(job.tokenizer, path)
    if job.trained_tokenizer or base_files.is_tokenizer_trained(job.cfg):
        (path / TRAINED_TOKENIZER).touch()


def weights_in(saved: Path, names: list[str]) -> dict[str, Tensor]:
    keys = {f"model/lm.{name}": name for name in names}
    return {keys[key]: value for key, value in checkpoint.read(saved, keys.__contains__)}


def save_in_parts(lm: Any, saved: Path, path: Path) -> None:
    weight_files.write(merge.trained(lm, saved), path, checkpoint.PART_BYTES)

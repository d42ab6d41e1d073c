"""Writing model/ and adapter/: ordinary Hugging Face folders, which load with no code of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import checkpoint
from config import ModelSpec
from job import Job
from model import LanguageModel
from modeling import building, weight_files
from modeling.loading import Pretrained, placeholder_model
from run_files import base_files, exports, merge, model_card, origin, stored_run
from run_files.base_files import CARD
from run_files.exports import LAST, Exports
from run_files.stored_run import Trained
from system import console, memory, storage
from tokenizing import published

LONG_MERGE = 10**9  # parameters


@dataclass(frozen=True)
class Export:
    """One step of a run, and where to write it."""

    trained: Trained
    lm: Any
    parameters: int
    step: int
    saved: Path | None  # the checkpoint that has the trained weights; None if `lm` has them
    into: Path
    names: Exports = LAST
    merges: bool = True  # whether LoRA writes model/ as well as adapter/
    in_parts: bool = False  # whether the weights go in many small files, since the model is too large for one rank

    @classmethod
    def of(cls, job: Job, lm: Any, step: int, saved: Path | None, names: Exports) -> "Export":
        cfg = job.cfg
        trained = Trained(
            spec=ModelSpec.of(vars(cfg)),
            run=cfg.folder,
            settings=vars(cfg),
            derived=job.derived,
            architecture=job.architecture,
            tokenizer=job.tokenizer,
            trained_tokenizer=job.trained_tokenizer,
            end_ids=job.end_ids,
            origin=job.origin,
        )
        in_parts = not (cfg.lora or job.technique.whole_model)
        return cls(trained, lm, job.parameters, step, saved, cfg.folder, names, not cfg.skip_merge, in_parts)


def export(job: Job, model: LanguageModel, step: int) -> None:
    """Write the run's last step. Every rank calls it, once the checkpoint of that step is written."""
    if job.ranks.rank == 0:
        # No rank has all of a split model, but the checkpoint does.
        saved = None if job.technique.whole_model else job.cfg.folder / "checkpoints" / f"step-{step}"
        write_from(Export.of(job, model.lm, step, saved, LAST))


def export_checkpoint(
    saved: Path, into: Path, merges: bool = True, base_model: str | None = None, trust_remote_code: bool = False
) -> None:
    """Write what the run would have written at that checkpoint, without running it. A kill leaves model/ behind."""
    stored = stored_run.of_checkpoint(saved, saved.parent.parent)
    spec = stored_run.with_runs_base(stored, stored.spec(trust_remote_code), base_model)
    trained = stored_run.as_trained(stored, spec)
    how = spec, trained.architecture, torch.bfloat16 if spec.lean else torch.float32, trained.derived
    lm = placeholder_model(*how) if spec.from_scratch else building.adapt_placeholders(spec, Pretrained(*how))
    parameters = sum(p.numel() for p in lm.parameters())
    write_from(Export(trained, lm, parameters, stored.state["step"], saved, into, LAST, merges, not spec.lora))


def write_from(wanted: Export) -> None:
    model, adapter = wanted.names.folders(wanted.into)
    transformers.logging.disable_progress_bar()
    memory.tune_allocator(keep_freed=False)  # the steps are over, and their gaps fit no whole tensor
    memory.give_back_host_memory()
    if wanted.names == LAST and wanted.step not in map(LAST.step_of, (model, adapter)):
        exports.set_conversions_aside(wanted.into)
    if wanted.trained.spec.lora:
        _replace(wanted, adapter, _write_adapter)
        if not wanted.merges:
            return remove(model)  # it would be of an earlier step
        if wanted.parameters > LONG_MERGE:
            console.say(f"{adapter} is safe; merging it into {model}, which Ctrl-C twice may cut short at no loss")
    write_model(wanted)


def write_model(wanted: Export) -> None:
    """Write only the whole model. With LoRA, its adapter must have been written."""
    _replace(wanted, wanted.into / wanted.names.model, _write_model)


def remove(folder: Path) -> None:
    base_files.keep_for_older_runs(folder)
    storage.remove_ours(folder)


def _replace(wanted: Export, folder: Path, write: Callable[[Export, Path], None]) -> None:
    """Write an export under another name, with its step, its origin and its card, and then rename it."""
    trained = wanted.trained

    def write_all(aside: Path) -> None:
        write(wanted, aside)
        base_files.remove_paths(aside)
        origin.write(trained.origin, aside)
        if CARD in storage.ours(folder) or not (folder / CARD).exists():  # else it is the user's
            model_card.write(aside, folder.name, trained, wanted.step)
        (aside / wanted.names.stamp).write_text(str(wanted.step))
        base_files.keep_for_older_runs(folder)

    storage.replace_folder(folder, write_all)


def _write_model(wanted: Export, path: Path) -> None:
    trained, (model, adapter) = wanted.trained, wanted.names.folders(wanted.into)
    with merge.on_its_base(trained) as found:
        if trained.spec.lora:
            weights = merge.with_towers(found, merge.merged(found, adapter, wanted.parameters))
        else:
            weights = merge.with_towers(found, merge.tuned(wanted.lm, wanted.saved))
        # save_pretrained refuses sampling settings that many published models have, so they go round it.
        generation, weights.lm.generation_config = weights.lm.generation_config, transformers.GenerationConfig()
        weight_files.write(weights, path, checkpoint.PART_BYTES if wanted.in_parts else weight_files.LARGEST_FILE)
        weights.lm.generation_config = generation
    _write_text_settings(trained, generation, path)
    base_files.add_to_export(trained.spec, trained.run, path, bool(trained.settings["chat_template"]))
    base_files.add_published_card(trained.origin.chain, path)
    if published.is_misread(trained.tokenizer, path):
        console.warn(
            f"AutoTokenizer gives any {trained.architecture.model_type} model that family's rules for text; "
            f"load the tokenizer in {model} with PreTrainedTokenizerFast"
        )


def _write_adapter(wanted: Export, path: Path) -> None:
    trained, lm, weights = wanted.trained, wanted.lm, None
    if base := trained.origin.base:
        settings = lm.peft_config["default"]
        settings.revision, settings.base_model_name_or_path = base.revision, origin.name_for_peft(base)
    if wanted.saved:
        names = {f"model/lm.{name}": name for name, _ in lm.named_parameters()}
        weights = {names[key]: value for key, value in checkpoint.read(wanted.saved, names.__contains__)}
    lm.save_pretrained(path, state_dict=weights, save_embedding_layers=False)
    (path / CARD).unlink(missing_ok=True)  # peft's own card has the base's path
    _write_text_settings(trained, lm.generation_config, path)


def _write_text_settings(trained: Trained, generation: Any, path: Path) -> None:
    """Write the tokenizer with the run's template, and the tokens that end a reply."""
    if trained.end_ids:  # generation should stop where the training turns did
        ends = {*stored_run.end_ids(generation), *trained.end_ids, trained.tokenizer.eos_token_id}
        generation.eos_token_id = sorted(ends - {None})
    generation.to_json_file(path / "generation_config.json")
    published.save(trained.tokenizer, path)
    if trained.trained_tokenizer or base_files.is_tokenizer_trained(trained.spec, trained.run):
        (path / base_files.TRAINED_TOKENIZER).touch()

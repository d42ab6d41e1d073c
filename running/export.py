"""model/ and adapter/: ordinary Hugging Face folders, which load with no code of ours."""

import json
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

import checkpoint
import technique
from errors import import_extra
from job import Job
from model import MERGE_IN_FP32, LanguageModel, blocks, pretrained_model
from runtime.storage import replace_folder

STEP = ".step"  # tells a model that is up to date from one that a kill left behind
TRAINED_TOKENIZER = ".trained-tokenizer"  # it is made of pieces of the text, so a private run refuses it


def exported_step(folder: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((folder / "model" / STEP).read_text())
    return None


def export(job: Job, model: LanguageModel, step: int) -> None:
    """Called on every rank, once the checkpoint of this step is written."""
    if job.ranks.rank == 0:
        write_folders(job, model.lm, step)


def write_folders(job: Job, lm: Any, step: int) -> None:
    folder = job.cfg.folder
    # No rank has all of a split model, but the checkpoint does.
    saved = folder / "checkpoints" / f"step-{step}" if not technique.of(job.cfg).whole_model else None
    write_from(job, lm, saved, step, folder / "model", folder / "adapter")


def write_from(job: Job, lm: Any, saved: Path | None, step: int, model: Path, adapter: Path) -> None:
    """The trained weights come from the parts in `saved`, or else from `lm`. Only LoRA writes `adapter`."""
    transformers.logging.disable_progress_bar()
    if job.cfg.lora:
        adapters = saved and weights_in(saved, [name for name, _ in lm.named_parameters()])
        options = {"state_dict": adapters, "save_embedding_layers": False}
        replace_folder(adapter, lambda path: lm.save_pretrained(path, **options))
        # The weights in training may be rounded or quantized, so merge into a fresh copy of the originals.
        dtype: Any = torch.float32 if job.parameters <= MERGE_IN_FP32 else "auto"
        base = pretrained_model(job.cfg, job.architecture, dtype)
        peft = import_extra("peft", "--lora")
        lm = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
    generation = lm.generation_config
    if job.end_ids:  # generation should stop where the training turns did
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        generation.eos_token_id = sorted({*known, *job.end_ids, job.tokenizer.eos_token_id} - {None})

    def write(path: Path) -> None:
        # save_pretrained refuses sampling settings that many published models have, so they go round it.
        lm.generation_config = transformers.GenerationConfig()
        lm.should_save_on_this_rank = lambda *_: True  # or a federated client, not being rank 0, would write nothing
        save_in_parts(lm, saved, path) if saved and not job.cfg.lora else lm.save_pretrained(path)
        lm.generation_config = generation
        generation.to_json_file(path / "generation_config.json")
        job.tokenizer.save_pretrained(path)
        if job.trained_tokenizer or Path(job.cfg.tokenizer or job.cfg.model, TRAINED_TOKENIZER).exists():
            (path / TRAINED_TOKENIZER).touch()
        (path / STEP).write_text(str(step))

    replace_folder(model, write)


def weights_in(saved: Path, names: list[str]) -> dict[str, Tensor]:
    keys = {f"model/lm.{name}": name for name in names}
    return {keys[key]: value for key, value in checkpoint.read(saved, keys.__contains__)}


def save_in_parts(lm: Any, saved: Path, path: Path) -> None:
    """A few blocks at a time. transformers renames and regroups a block's weights, so each is kept together."""
    block_of = {id(p): number for number, block in enumerate(blocks(lm)) for p in block.parameters()}
    groups = [[name for name, _ in run] for _, run in groupby(lm.named_parameters(), lambda x: block_of.get(id(x[1])))]
    part = {name: value for name, value in lm.state_dict(keep_vars=True).items() if not isinstance(value, nn.Parameter)}
    files: list[Path] = []
    for names in groups:
        part |= weights_in(saved, names)
        if names is groups[-1] or sum(value.nbytes for value in part.values()) >= checkpoint.PART_BYTES:
            lm.save_pretrained(path, state_dict=part)
            files.append((path / "model.safetensors").rename(path / f"part-{len(files)}"))
            part = {}
    if len(files) == 1:
        files[0].rename(path / "model.safetensors")
        return
    places: dict[str, str] = {}
    size = sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file.rename(path / name), "pt") as opened:
            places |= dict.fromkeys(opened.keys(), name)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (path / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")

"""model/ and adapter/: ordinary Hugging Face folders, which load with no code of ours."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from errors import import_extra
from job import Job
from model import MERGE_IN_FP32, pretrained_model
from storage import replace_folder

STEP = ".step"  # tells a model that is up to date from one that a kill left behind


def exported_step(folder: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((folder / "model" / STEP).read_text())
    return None


def export(job: Job, lm: Any, step: int) -> None:
    folder = job.cfg.folder
    transformers.logging.disable_progress_bar()
    if job.cfg.lora:
        replace_folder(folder / "adapter", lambda path: lm.save_pretrained(path, save_embedding_layers=False))
        # The weights in training may be rounded or quantized, so merge into a fresh copy of the originals.
        dtype: Any = torch.float32 if job.parameters <= MERGE_IN_FP32 else "auto"
        base = pretrained_model(job.cfg, job.architecture, dtype)
        peft = import_extra("peft", "--lora")
        lm = peft.PeftModel.from_pretrained(base, folder / "adapter", torch_device="cpu").merge_and_unload()
    generation = lm.generation_config
    if job.end_ids:  # generation should stop where the training turns did
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        generation.eos_token_id = sorted({*known, *job.end_ids, job.tokenizer.eos_token_id} - {None})

    def write(path: Path) -> None:
        # save_pretrained refuses sampling settings that many published models have, so they go round it.
        lm.generation_config = transformers.GenerationConfig()
        lm.save_pretrained(path)
        lm.generation_config = generation
        generation.to_json_file(path / "generation_config.json")
        job.tokenizer.save_pretrained(path)
        (path / STEP).write_text(str(step))

    replace_folder(folder / "model", write)

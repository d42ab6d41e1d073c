"""Export a checkpoint without running its run, for when a kill has left model/ behind it."""

from dataclasses import replace
from pathlib import Path

import torch

from modeling import architecture, building, vocabulary
from modeling.loading import Pretrained, placeholder_model
from running import as_trained, export, newest, origin
from running.merge import Trained


def write(
    saved: Path, into: Path, merges: bool = True, base_model: str | None = None, trust_remote_code: bool = False
) -> None:
    """Write model/ or adapter/ into that folder, as the run would have. Under LoRA, `merges` asks for both."""
    source = newest.of_checkpoint(saved, saved.parent.parent)
    cfg = as_trained.with_runs_base(source, as_trained.flags_of(source, trust_remote_code), base_model)
    tokenizer, ends = as_trained.tokenizer_of(source, cfg)
    config = architecture.configure(cfg, architecture.load_config(cfg), tokenizer)
    if (derived := source.derived).vocabulary:
        vocabulary.grow(config, derived.vocabulary)
    dtype = torch.bfloat16 if cfg.lean else torch.float32
    base = None if cfg.from_scratch else Pretrained(cfg, config, dtype, derived)
    lm = building.adapt_placeholders(cfg, base) if base else placeholder_model(cfg, config, dtype, derived)
    trained = Trained(
        cfg=replace(cfg, skip_merge=bool(cfg.lora) and not merges),
        derived=derived,
        architecture=config,
        parameters=sum(p.numel() for p in lm.parameters()),
        tokenizer=tokenizer,
        trained_tokenizer=source.state["tokenizer"],
        end_ids=sorted(ends),
        origin=origin.of_a_checkpoint(source.state, source.run),
    )
    export.write_from(trained, lm, saved, source.state["step"], into / "model", into / "adapter")

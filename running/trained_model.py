"""Load what a run has left, for generate.py: an export or a checkpoint, with its base as the run had it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers

import checkpoint
from config import Config
from errors import UserError, first_line, import_extra
from modeling import architecture, building, lora, vocabulary
from modeling.derived import Derived
from modeling.loading import Pretrained
from running import as_trained, integrity, newest, placement, run_folder
from running.as_trained import end_ids
from running.newest import Source
from system import console, hardware, hub, packages
from tokenizing.tokenizer import load_tokenizer

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Speaker:
    """A model and its tokenizer. It answers inside `with speaker.turn()`, since two speakers may share weights."""

    lm: Any
    tokenizer: Any
    turn: Callable[[], AbstractContextManager[Any]] = nullcontext


def load(
    source: Source, device: str, trust_remote_code: bool, compare: bool = False, base_model: str | None = None
) -> dict[str, Speaker]:
    """The speaker under "run", and with `compare` its base under "base", which comes first."""
    try:
        return _speakers(source, device, trust_remote_code, compare, base_model)
    except UserError:
        raise
    except Exception as error:  # each file format and device has exceptions of its own
        reason = f"cannot load {source.folder} ({first_line(error)}); check it, or try --device cpu"
        raise hub.fault_behind(error) or UserError(packages.missing(error) or reason) from None


def _speakers(
    source: Source, device: str, trust_remote_code: bool, compare: bool, base_model: str | None
) -> dict[str, Speaker]:
    cfg = as_trained.flags_of(source, trust_remote_code)
    own = Config(model=str(source.folder), lora=1, pin=cfg.pin, trust_remote_code=trust_remote_code)
    by_its_rules = Derived(rules=source.derived.rules)  # an export has its new tokens built in
    is_adapter = own.base != own.model
    packs = bool(cfg.quantize) and (is_adapter or source.is_checkpoint)
    if compare and not is_adapter and (cfg.from_scratch or not source.state):
        why = "was trained from scratch" if cfg.from_scratch else "is a plain model folder"
        raise UserError(f"{source.folder} {why}, so it has no base; drop --compare, or name a run that tuned a model")
    try:
        if packs:
            for extra in ("peft", "bitsandbytes"):
                import_extra(extra, "a run in 4 bits")
        if is_adapter:
            own = as_trained.with_adapters_base(source, cfg, replace(own, base_model=base_model))
        elif source.is_checkpoint or compare:
            cfg = as_trained.with_runs_base(source, cfg, base_model)
    except UserError as error:
        if compare or base_model or not source.merged:
            raise
        console.aside(f"warning: using the merged {source.merged}, which is not in 4 bits, because {error}")
        integrity.model(source.merged)
        return _speakers(replace(source, folder=source.merged, merged=None), device, trust_remote_code, compare, None)

    base = own.base if is_adapter else cfg.base
    if source.is_checkpoint:
        run = _from_checkpoint(source, cfg, device)
    elif packs:
        run = _from_four_bits(
            replace(own, quantize=cfg.quantize), by_its_rules, _run_dtype(source, cfg, device), device
        )
    else:
        run = _from_folder(own, by_its_rules, load_tokenizer(own), device)
    newest.note_step(source, packs)
    if not compare:
        return {"run": run}
    of_the_base = replace(own, model=base, base_model=None, pin=(*own.pin, *_pin_of(own, base)))
    return {"base": _base_of(run, of_the_base, by_its_rules, device), "run": run}


def _pin_of(cfg: Config, name: str) -> list[str]:
    return [f"{name}@{revision}"] if (revision := cfg.revision(name)) else []


def _run_dtype(source: Source, cfg: Config, device: str) -> torch.dtype:
    """The type that the run kept its weights in. They are rounded to it before they are quantized."""
    precision = "bf16" if cfg.lean else run_folder.read_json(source.run / "summary.json").get("precision")
    if not precision:  # the run has yet to end, so it is taken to be on this PC's cards
        cards = [hardware.describe(each) for each in placement.devices_for(device)]
        precision = hardware.pick_precision("auto", cards)[0] if cfg.precision == "auto" else cfg.precision
    trained_on = torch.device("cuda" if cfg.device == "auto" else cfg.device)
    return building.weight_dtype(cfg, trained_on, hardware.DTYPES[precision])


def _from_folder(cfg: Config, derived: Derived, tokenizer: Any, device: str) -> Speaker:
    """A whole model, or an adapter on one, in the type that its files have."""
    revision = cfg.revision(cfg.base)
    config = transformers.AutoConfig.from_pretrained(
        cfg.base, trust_remote_code=cfg.trust_remote_code, revision=revision
    )
    options = architecture.options(cfg, config) | {"revision": revision or "main"}
    lm = architecture.auto_class(cfg, config, derived).from_pretrained(cfg.base, **options)
    if cfg.base != cfg.model:
        if (rows := vocabulary.rows_needed(cfg, tokenizer, 0)) > config.get_text_config().vocab_size:
            lm.resize_token_embeddings(rows, mean_resizing=False)  # the adapter has the new rows
        lm = _with_generation_config(lora.read(lm, cfg.model), cfg.model)
    return Speaker(placement.spread(lm, device), tokenizer)


def _from_four_bits(cfg: Config, derived: Derived, dtype: torch.dtype, device: str) -> Speaker:
    """An adapter's folder, on a base that is quantized by the very code that trained it."""
    config, tokenizer = architecture.load_config(cfg), load_tokenizer(cfg)
    if (rows := vocabulary.rows_needed(cfg, tokenizer, 0)) > config.get_text_config().vocab_size:
        vocabulary.grow(config, rows)
    base = Pretrained(cfg, config, dtype, derived, packs=True)
    lm = _with_generation_config(building.adapt_placeholders(cfg, base), cfg.model)
    return Speaker(placement.spread(lm, device, base), tokenizer)


def _with_generation_config(lm: Any, folder: str) -> Any:
    with suppress(OSError):  # peft itself writes none
        lm.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return lm


def _from_checkpoint(source: Source, cfg: Config, device: str) -> Speaker:
    """Build the model as the run did, and give it the checkpoint's values for all that trained."""
    tokenizer, ends = as_trained.tokenizer_of(source, cfg)
    config = architecture.configure(cfg, architecture.load_config(cfg), tokenizer)
    if (derived := source.derived).vocabulary:
        vocabulary.grow(config, derived.vocabulary)
    dtype = _run_dtype(source, cfg, device)
    base = None if cfg.from_scratch else Pretrained(cfg, config, dtype, derived, bool(cfg.quantize))
    lm = building.adapt_placeholders(cfg, base) if base else building.load(cfg, config, _CPU, dtype, derived)
    wanted = {f"model/lm.{name}": p for name, p in lm.named_parameters() if p.requires_grad}
    for key, value in checkpoint.read(source.folder, lambda key: key.startswith("model/")):
        if (p := wanted.pop(key, None)) is None or p.shape != value.shape:
            raise UserError(f"the checkpoint's {key} does not fit {cfg.model}; use the model that the run began from")
        p.data = value.to(p.dtype)
        if base:
            base.name_of.pop(p, None)  # or it would be filled from the base's files
    if wanted:
        raise UserError(f"the checkpoint has no {min(wanted)}; use the library versions in its state.json")
    if ends:
        lm.generation_config.eos_token_id = sorted(ends | end_ids(lm.generation_config))
    return Speaker(placement.spread(lm, device, base), tokenizer)


def _base_of(run: Speaker, cfg: Config, derived: Derived, device: str) -> Speaker:
    """The base, with its own tokenizer. If it has no chat template it borrows the run's, to be asked the same."""
    try:
        tokenizer = load_tokenizer(cfg)
    except hub.Unreachable:
        raise
    except UserError:  # the model comes without one
        tokenizer = run.tokenizer
    config = architecture.load_config(cfg)
    try:
        generation = transformers.GenerationConfig.from_pretrained(
            cfg.model, revision=cfg.revision(cfg.model) or "main"
        )
    except OSError:
        generation = transformers.GenerationConfig.from_model_config(config)
    if not tokenizer.chat_template:
        tokenizer.chat_template = run.tokenizer.chat_template
    if not hasattr(run.lm, "disable_adapter"):
        return _from_folder(cfg, derived, tokenizer, device)
    if new := range(config.get_text_config().vocab_size, run.lm.config.get_text_config().vocab_size):
        generation.suppress_tokens = [*(generation.suppress_tokens or ()), *new]  # the base has no such tokens
    return Speaker(run.lm, tokenizer, partial(_without_adapter, run.lm, generation))


@contextmanager
def _without_adapter(lm: Any, generation: Any) -> Iterator[None]:
    inner = lm.get_base_model()
    own, inner.generation_config = inner.generation_config, generation
    try:
        with lm.disable_adapter():
            yield
    finally:
        inner.generation_config = own

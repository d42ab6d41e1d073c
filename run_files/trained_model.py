"""Load what a run has left, for generate.py: an export or a checkpoint, with its base as the run had it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers

import checkpoint
import errors
from config import ModelSpec
from errors import UserError, first_line, import_extra
from modeling import architecture, building, lora, placement, vocabulary
from modeling.derived import Derived
from modeling.loading import Pretrained
from run_files import exports, stored_run
from run_files.stored_run import Stored
from system import checksums, console, hardware, hub
from tokenizing.tokenizer import load_tokenizer

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Speaker:
    """A model and its tokenizer. It answers inside `with speaker.turn()`, since two speakers may share weights."""

    lm: Any
    tokenizer: Any
    turn: Callable[[], AbstractContextManager[Any]] = nullcontext


def load(
    stored: Stored, device: str, trust_remote_code: bool, compare: bool = False, base_model: str | None = None
) -> dict[str, Speaker]:
    """The run's model under "run". With `compare`, its base comes before it, under "base"."""
    try:
        return _speakers(stored, device, trust_remote_code, compare, base_model)
    except UserError:
        raise
    except Exception as error:  # each file format and device has exceptions of its own
        reason = f"cannot load {stored.folder} ({first_line(error)}); check it, or try --device cpu"
        raise hub.fault_behind(error) or UserError(errors.missing_package(error) or reason) from None


def _speakers(
    stored: Stored, device: str, trust_remote_code: bool, compare: bool, base_model: str | None
) -> dict[str, Speaker]:
    began = stored.spec(trust_remote_code)
    own = ModelSpec(model=str(stored.folder), lora=1, pin=began.pin, trust_remote_code=trust_remote_code)
    by_its_rules = Derived(rules=stored.derived.rules)  # an export has its new tokens built in
    is_adapter = own.base != own.model
    packs = bool(began.quantize) and (is_adapter or stored.is_checkpoint)
    if compare and not is_adapter and (began.from_scratch or not stored.state):
        why = "was trained from scratch" if began.from_scratch else "is a plain model folder"
        raise UserError(f"{stored.folder} {why}, so it has no base; drop --compare, or name a run that tuned a model")
    try:
        for extra in ("peft", "bitsandbytes") if packs else ():
            import_extra(extra, "a run in 4 bits")
        if is_adapter:
            own = stored_run.with_adapters_base(stored, replace(own, base_model=base_model))
        elif stored.is_checkpoint or compare:
            began = stored_run.with_runs_base(stored, began, base_model)
    except UserError as error:
        if compare or base_model or not stored.merged:
            raise
        console.aside(f"warning: using the merged {stored.merged}, which is not in 4 bits, because {error}")
        exports.check(stored.merged)
        return _speakers(replace(stored, folder=stored.merged, merged=None), device, trust_remote_code, compare, None)

    if stored.is_checkpoint:
        run = _from_checkpoint(stored, began, device)
    elif packs:
        dtype = _run_dtype(stored, began, device)
        run = _from_four_bits(replace(own, quantize=began.quantize), by_its_rules, dtype, device)
    else:
        run = _from_folder(own, by_its_rules, load_tokenizer(own), device)
    _say_which_step(stored, packs)
    if not compare:
        return {"run": run}
    name = own.base if is_adapter else began.base
    pin = [f"{name}@{revision}"] if (revision := own.revision(name)) else []
    base = replace(own, model=name, base_model=None, pin=(*own.pin, *pin))
    return {"base": _base_of(run, base, by_its_rules, device), "run": run}


def _say_which_step(stored: Stored, in_four_bits: bool) -> None:
    latest = stored.state.get("step")  # of the run's checkpoints; the first release's adapter/ has no stamp of its own
    last, newer = exports.LAST.step_of(stored.folder), ""
    if last is not None and latest and latest > last:
        newer = f"; {stored.run / 'checkpoints'}/step-{latest} is newer"
    if step := last or exports.BEST.step_of(stored.folder) or latest:
        console.aside(f"loaded step {step} from {stored.folder}{', on its base in 4 bits' * in_four_bits}{newer}")


def _run_dtype(stored: Stored, spec: ModelSpec, device: str) -> torch.dtype:
    """The type that the run kept its weights in. They are rounded to it before they are quantized."""
    precision = "bf16" if spec.lean else checksums.read_record(stored.run / "summary.json").get("precision")
    if (precision := precision or stored.settings["precision"]) == "auto":  # it has yet to end, so assume these cards
        precision = hardware.pick_precision("auto", list(map(hardware.describe, placement.devices_for(device))))[0]
    trained_on = torch.device("cuda" if stored.settings["device"] == "auto" else stored.settings["device"])
    return building.weight_dtype(spec, trained_on, hardware.DTYPES[precision])


def _from_folder(spec: ModelSpec, derived: Derived, tokenizer: Any, device: str) -> Speaker:
    """A whole model, or an adapter on one, in the type that its files have."""
    revision = spec.revision(spec.base)
    config = transformers.AutoConfig.from_pretrained(
        spec.base, trust_remote_code=spec.trust_remote_code, revision=revision
    )
    options = architecture.options(spec, config) | {"revision": revision or "main", "use_kernels": False}
    lm = architecture.auto_class(spec, config, derived).from_pretrained(spec.base, **options)
    if spec.base != spec.model:
        if (rows := vocabulary.rows_needed(spec, tokenizer, 0)) > config.get_text_config().vocab_size:
            lm.resize_token_embeddings(rows, mean_resizing=False)  # the adapter has the new rows
        lm = _with_generation_config(lora.read(lm, spec.model), spec.model)
    return Speaker(placement.spread(lm, device), tokenizer)


def _from_four_bits(spec: ModelSpec, derived: Derived, dtype: torch.dtype, device: str) -> Speaker:
    """An adapter's folder, on a base that is quantized by the very code that trained it."""
    config, tokenizer = architecture.load_config(spec), load_tokenizer(spec)
    if (rows := vocabulary.rows_needed(spec, tokenizer, 0)) > config.get_text_config().vocab_size:
        vocabulary.grow(config, rows)
    base = Pretrained(spec, config, dtype, derived, packs=True)
    lm = _with_generation_config(building.adapt_placeholders(spec, base), spec.model)
    return Speaker(placement.spread(lm, device, base), tokenizer)


def _with_generation_config(lm: Any, folder: str) -> Any:
    with suppress(OSError):  # peft itself writes none
        lm.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return lm


def _from_checkpoint(stored: Stored, spec: ModelSpec, device: str) -> Speaker:
    """Build the model as the run did, and give it the checkpoint's values for all that trained."""
    trained, dtype = stored_run.as_trained(stored, spec), _run_dtype(stored, spec, device)
    config, derived = trained.architecture, trained.derived
    base = None if spec.from_scratch else Pretrained(spec, config, dtype, derived, bool(spec.quantize))
    lm = building.adapt_placeholders(spec, base) if base else building.load(spec, config, _CPU, dtype, derived)
    wanted = {f"model/lm.{name}": p for name, p in lm.named_parameters() if p.requires_grad}
    for key, value in checkpoint.read(stored.folder, lambda key: key.startswith("model/")):
        if (p := wanted.pop(key, None)) is None or p.shape != value.shape:
            raise UserError(f"the checkpoint's {key} does not fit {spec.model}; use the model that the run began from")
        p.data = value.to(p.dtype)
        if base:
            base.name_of.pop(p, None)  # or it would be filled from the base's files
    if wanted:
        raise UserError(f"the checkpoint has no {min(wanted)}; use the library versions in its state.json")
    if trained.end_ids:
        lm.generation_config.eos_token_id = sorted({*trained.end_ids, *stored_run.end_ids(lm.generation_config)})
    return Speaker(placement.spread(lm, device, base), trained.tokenizer)


def _base_of(run: Speaker, spec: ModelSpec, derived: Derived, device: str) -> Speaker:
    """The base, with its own tokenizer. If it has no chat template it borrows the run's, to be asked the same."""
    try:
        tokenizer = load_tokenizer(spec)
    except hub.Unreachable:
        raise
    except UserError:  # the model comes without one
        tokenizer = run.tokenizer
    config = architecture.load_config(spec)
    try:
        generation = transformers.GenerationConfig.from_pretrained(
            spec.model, revision=spec.revision(spec.model) or "main"
        )
    except OSError:
        generation = transformers.GenerationConfig.from_model_config(config)
    if not tokenizer.chat_template:
        tokenizer.chat_template = run.tokenizer.chat_template
    if not hasattr(run.lm, "disable_adapter"):
        return _from_folder(spec, derived, tokenizer, device)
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

"""Which model to convert, and where the result goes. It needs no torch, so a wrong name is reported at once."""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from errors import UserError, first_line
from flags import run_flags
from reading.sources import RUN_MARKER
from reading.upgrade import record_of
from run_files.exports import BEST, GGUF, LAST

MERGED = {each.adapter: each.model for each in (LAST, BEST)}  # for a run's adapter, the model that has it merged in
# Not every safetensors file: Mistral's repositories have the weights twice.
HUB_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "model*.safetensors"]


@dataclass(frozen=True)
class Places:
    model: Path
    out: Path
    name: str  # in the letters that Ollama takes
    title: str = ""  # the run's own name, in any letters
    stem: str = ""  # of the file, if `name` is not for others to see

    @property
    def in_ollama(self) -> str:
        """The model's name in Ollama. A name that is not ASCII gets a hash, so that two such names still differ."""
        if self.title.isascii():
            return self.name
        return f"{self.name}-{hashlib.sha256(self.title.encode(errors='replace')).hexdigest()[:6]}"

    def file(self, kind: str) -> Path:
        return self.out / f"{self.stem or self.name}-{kind}.gguf"


def locate(given: Path) -> Places:
    model = next((path for path in (given / "model", given) if (path / "config.json").is_file()), None)
    if model is None:
        raise UserError(why_no_model(given))
    return _places(given, model)


def locate_adapter(given: Path) -> Places:
    for adapter, merged in MERGED.items():
        if given.name == merged:
            given = given.with_name(adapter)
    found = next((path for path in (given / "adapter", given) if (path / "adapter_config.json").is_file()), None)
    if found is None:
        raise UserError(f"there is no adapter in {given}; name a run that had --lora, or drop --adapter")
    return _places(found, found)


def locate_in_place_of(run: Path, exports: Path, as_adapter: bool) -> Places:
    """Convert what is in `exports`, into the files that the run's own model/ or adapter/ would give."""
    name = "adapter" if as_adapter else "model"
    if not (exports / name).exists():
        raise UserError(f"there is no adapter in {run}; name a run that had --lora, or drop --adapter")
    return replace(_places(run / name, run / name), model=exports / name)


def is_for_the_hub(given: Path) -> bool:
    """Whether it names a model on the Hub. One that begins with a local folder, such as runs/typo, is a typo."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(given), re.ASCII)) and not os.path.lexists(given.parts[0])


def download(name: str) -> Places:
    """Fetch a model from the Hub. The result goes in the current folder, since the Hub's cache is not ours."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=HUB_FILES, ignore_patterns="*/*"))
    except Exception as error:  # the Hub's client and its HTTP library have exceptions of their own
        raise UserError(
            f"there is no folder {name}, and no such model can be had from the Hub ({first_line(error)}); "
            "check its spelling, the network, and `hf auth login` if it is gated"
        ) from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} on the Hub has no config.json; name a whole model in transformers' format")
    short = plain_name(name.rpartition("/")[2])
    return Places(folder, Path(GGUF, short), short)


def _places(given: Path, model: Path) -> Places:
    whole = model.resolve()
    if model != given or not (whole.parent / RUN_MARKER).exists():  # the user named a run, or a model outside any run
        title = given.resolve().name
        stem = "model" if _name_reveals_data(given) else ""
        return Places(model, given / GGUF, plain_name(title), title, stem)
    # The user named a folder in a run, such as best/. Training replaces those, so nothing is written inside them.
    run = given.parent if given.parent.resolve() == whole.parent else whole.parent
    own = "" if whole.name == "model" else whole.name
    stem = whole.name if _name_reveals_data(run) else ""
    return Places(model, run / GGUF / own, plain_name(f"{whole.parent.name}-{own}"), whole.parent.name, stem)


def _name_reveals_data(run: Path) -> bool:
    """Tell whether a run's name has a word of its files' or speakers' names, which an upload of gguf/ would reveal."""

    def words(text: str) -> set[str]:
        return set(re.findall("[a-z]+|[0-9]+", text.replace(run_flags.CLIENT, "N").lower()))

    flags = record_of(run).get("settings", {}) | (run_flags.recorded(run, ()) or {})
    paths = [*flags.get("data", ()), *flags.get("val_data", ()), *filter(os.path.isabs, [flags.get("model", "")])]
    private = " ".join([*(Path(path).name for path in paths), *flags.get("speaker", ())])
    return bool(words(run.resolve().name) & words(private) - {"chat"})  # too common a word to reveal anything


def why_no_model(given: Path) -> str:
    if not given.is_dir():
        return f"there is no folder {given}; name a run's folder, or a model's"
    whole = given.resolve()
    merged = whole.parent / MERGED.get(whole.name, whole.name)
    if (merged / "config.json").exists():
        return f"{given} is only an adapter; name {merged}, which has it merged in, or add --adapter"
    if any((path / "adapter_config.json").exists() for path in (given, given / "adapter")):
        advice = "run the training command again without --skip-merge, or add --adapter"
        return f"{given} has an adapter but no merged model; {advice}"
    return f"there is no model in {given}; a run writes model/ when it finishes or is stopped"


def plain_name(text: str) -> str:
    """A name in lower-case letters, digits and hyphens, which is all that Ollama takes."""
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", text.lower()))[-60:].lstrip("-.") or "hometrain"

"""What a run keeps of the local models that it is made from, since they may move, change or go on training.

It has hard links to their weights in .bases/. These take no room while the original exists, and a run never rewrites
a file of an export in place. Small files, such as the licence, are copied, and end up in model/.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file

from config import ModelSpec
from modeling import fingerprint
from reading.adapters import adapter_settings
from run_files import exports, origin
from run_files.origin import Reference
from system import checksums, console, storage

CARD, BASES_CARD = "README.md", "README-base.md"
TRAINED_TOKENIZER = ".trained-tokenizer"  # it is made of pieces of the text, so a private run refuses it
_COPIES = ".base-files"  # in a run, while it trains
_ALWAYS_THERE = ("config.json", "tokenizer_config.json")  # one of them, in a model or a tokenizer
# A base's folder may hold anything, such as the user's data. Only files with these names belong to the model.
TEMPLATES = ["chat_template.jinja", "chat_template.json"]
VOCABULARIES = ["vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "tekken.json", "emoji.json"]
TOKENIZER = [
    *TEMPLATES,
    *VOCABULARIES,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenization_*.py"),
    *("*.model", "*.model.v*", "*.spm", "*.tiktoken"),
]
SMALL_FILES = [
    *TOKENIZER,
    *("config.json", "generation_config.json", "params.json", "*processor_config.json", "SYSTEM_PROMPT.txt"),
    *(CARD, "*LICEN[SC]E*", "NOTICE*", "Notice*", "COPYING*", "*USE_POLICY*", "*TERMS_OF_USE*"),
    *("[Ll]icen[sc]e", "[Ll]icen[sc]e.txt", "*[Ll]icen[sc]e*.md", "*[Ll]icen[sc]e*.pdf"),
]
# Libraries note in these files where they were loaded from or trained on.
_SETTINGS = ["*config.json", "params.json", "special_tokens_map.json"]
_PATH = re.compile(r"(~|\.\.?|/[^/\s]+)/\S|[A-Za-z]:[\\/]")


def matches(file: Path, patterns: list[str]) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in patterns)


def _cached(name: str, file: str, revision: str | None) -> str | None:
    with suppress(OSError):  # also if the name is that of a folder which has gone
        return cached_file(name, file, revision=revision, local_files_only=True)
    return None


def listed(name: str, revision: str | None = None) -> list[Path]:
    """A model's own small files: its settings, tokenizer, card and licence, and its code if it runs any."""
    folder = Path(name)
    if not folder.is_dir():
        with suppress(Exception):  # without the hub, what is in the cache has to do: an export must not fail
            snapshot_download(name, revision=revision, allow_patterns=[*SMALL_FILES, "*.py"], ignore_patterns="*/*")
        with suppress(Exception):  # a mirror may serve files and no listing, and the card has the licence
            cached_file(name, CARD, revision=revision)
        if not (found := next(filter(None, (_cached(name, file, revision) for file in _ALWAYS_THERE)), None)):
            return []
        folder = Path(found).parent
    own = [file for file in folder.iterdir() if file.is_file() and matches(file, SMALL_FILES)]
    return list({*own, *(module for file in own if file.name.endswith("config.json") for module in _code_of(file))})


def _code_of(settings: Path) -> list[Path]:
    """The Python files that a config's auto_map names, and those that they import from beside them."""
    with suppress(OSError, ValueError):  # an export must not fail for a damaged file of its base
        names = re.findall(r'"(\w+)\.\w+"', json.dumps(json.loads(settings.read_bytes()).get("auto_map")))
        modules = [file for name in names if (file := settings.with_name(f"{name}.py")).is_file()]
        return [*modules, *(Path(path) for file in modules for path in get_relative_import_files(file))]
    return []


def bytes_to_copy(models: Iterable[str], run: Path) -> int:
    """The size of those models that `linking` will copy, since they are another run's and on another disk."""
    if (run / origin.HELD).exists():
        return 0
    disk = storage.nearest_existing(run).stat().st_dev
    files = (file for name in models if origin.is_replaceable(name) for file in Path(name).glob("*.safetensors"))
    return sum(file.stat().st_size for file in files if file.stat().st_dev != disk)


@contextmanager
def linking(run: Path, models: list[tuple[str, Reference]]) -> Iterator[None]:
    """Link these models into the run. That takes effect after the block, which checks that they have not changed.

    The links of an overwritten run go, except an adapter's base: a copy of that adapter may have no other.
    """
    local = {each.fingerprint: (name, each) for name, each in models if each.held}
    for name, _ in list(local.values()):  # a teacher may be an adapter, which needs its own base
        base = origin.of_an_export(Path(name)).base if adapter_settings(name) else None
        if base and base.held and (found := origin.search(base, origin.places(base, ModelSpec(model=name).base))):
            local.setdefault(base.fingerprint, (found, origin.refer_to(found, base.fingerprint, None, run)))
    wanted = {Path(str(each.held)): (name, each) for name, each in local.values()}
    try:
        with ExitStack() as stack:
            staged = {}
            for held, (name, each) in wanted.items():
                if Path(name).resolve() != held:
                    aside = stack.enter_context(storage.folder_aside(held))
                    with suppress(FileNotFoundError):  # it has just moved, which the block will report
                        if _link(Path(name), fingerprint.contents(name)[1], aside, held):
                            source = checksums.sealed(each.record(held))
                            (aside / origin.SOURCE).write_text(json.dumps(source), encoding="utf-8")
                            staged[held] = aside
            yield
            for held, aside in staged.items():
                if (held / origin.ADAPTED).exists():
                    (aside / origin.ADAPTED).touch()
                shutil.rmtree(held, ignore_errors=True)
                storage.publish(aside, held)
            for held in set(run.resolve().glob(f"{origin.HELD}/*")) - wanted.keys():
                if (held / origin.SOURCE).exists() and not (held / origin.ADAPTED).exists():
                    shutil.rmtree(held, ignore_errors=True)
    finally:
        with suppress(OSError):  # unless it is empty
            (run / origin.HELD).rmdir()


def _link(source: Path, weights: Iterable[Path], into: Path, earlier: Path) -> bool:
    """Give `into` a model's files. False if links are impossible and no run will replace the model."""
    for file in weights:
        target, copied = into / file.relative_to(source), earlier / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            checksums.link(file, target)
        except OSError:  # it is on another disk, or on exFAT, or another user's
            if not origin.is_replaceable(str(source)):
                return False
            with suppress(OSError):  # an earlier start may have made the copy
                if checksums.remembered_sha256(copied) == checksums.remembered_sha256(file):
                    checksums.link(copied, target)
            if not target.exists():
                shutil.copyfile(file, target)
    # People edit the other files in place, which would change a link too.
    small = [*listed(str(source)), *source.glob("*.index.json"), source / "adapter_config.json"]
    for path in small + [source / name for name in (*storage.ours(source), storage.SUMS, storage.WRITTEN)]:
        if path.exists() and not (into / path.name).exists():
            copy = partial(shutil.copytree, copy_function=shutil.copyfile) if path.is_dir() else shutil.copyfile
            copy(path, into / path.name)
    return True


def keep_for_older_runs(export: Path) -> None:
    """Call this before an export is replaced. A run of the third release has no links, but has left a note here."""
    every = sorted(export.parent.glob(f".dependents/{export.name}-{'[0-9a-f]' * 12}"))
    if not every or not export.is_dir():
        return
    notes = every[0].with_name(origin.superseded(export, fingerprint.of(str(export)) or "").name)
    if notes not in every:
        if not (storage.changed(export) and exports.has_whole_weights(export)):
            return
        notes = every[0]  # only its settings have been edited, which can be undone
    if not (kept := origin.superseded(export, notes.name[-12:])).exists():
        with storage.folder_aside(kept) as aside:
            _link(export, export.glob("*.safetensors"), aside, kept)
            storage.publish(aside, kept)
    runs = ", ".join(sorted(console.nearby(os.fsdecode(note.read_bytes())) for note in notes.iterdir()))
    console.row("kept", f"the earlier {export} is now in {console.nearby(kept)}, for {runs}, whose base it is")
    shutil.rmtree(notes)


def _sources(spec: ModelSpec) -> dict[str, str | None]:
    return {
        "base": None if spec.from_scratch else spec.base,
        "tokenizer": None if spec.trains_tokenizer else spec.tokenizer or spec.base,
    }


def copy_small_files(spec: ModelSpec, run: Path) -> None:
    """Copy what an export takes from a local base or tokenizer into the run's folder, until release()."""
    release(run)
    for role, name in _sources(spec).items():
        if name and Path(name).is_dir():
            (copies := run / _COPIES / role).mkdir(parents=True)
            for file in of(spec, None, role):
                shutil.copyfile(file, copies / file.name)
    if is_tokenizer_trained(spec, run):
        (run / _COPIES).mkdir(exist_ok=True)
        (run / _COPIES / TRAINED_TOKENIZER).touch()


def release(run: Path) -> None:
    shutil.rmtree(run / _COPIES, ignore_errors=True)


def is_tokenizer_trained(spec: ModelSpec, run: Path) -> bool:
    return any(Path(folder, TRAINED_TOKENIZER).exists() for folder in (spec.tokenizer or spec.model, run / _COPIES))


def of(spec: ModelSpec, run: Path | None, role: str) -> list[Path]:
    """The small files of the "base" or of the "tokenizer", if the run used one. The run's copies come first."""
    if not (name := _sources(spec)[role]):
        return []
    is_copied = run and (run / _COPIES / role).is_dir()
    files = list(Path(f"{run}/{_COPIES}/{role}").iterdir()) if is_copied else listed(name, spec.revision(name))
    return [file for file in files if matches(file, TOKENIZER) == (role == "tokenizer")]


def add_to_export(spec: ModelSpec, run: Path, export: Path, has_own_template: bool) -> None:
    """Put the small files beside what the export has written."""
    for file in [*of(spec, run, "base"), *of(spec, run, "tokenizer")]:
        is_replaced = file.name == CARD or (has_own_template and matches(file, TEMPLATES))
        if not is_replaced and not (export / file.name).exists():
            shutil.copyfile(file, export / file.name)


def add_published_card(chain: list[dict[str, Any]], export: Path) -> None:
    """Copy the card of the nearest base on the Hub. A local model's card may name its owner's data and folders."""
    nearest = next((each for each in chain if each["revision"]), None)
    if nearest and (card := _cached(nearest["name"], CARD, nearest["revision"])):
        shutil.copyfile(card, export / BASES_CARD)


def remove_paths(export: Path) -> None:
    """Take the paths of this PC, and of the base's maker, out of an export's settings."""

    def is_a_path(key: str, value: object) -> bool:
        if not isinstance(value, str) or key in ("base_model_name_or_path", "content") or key.endswith("token"):
            return False
        names_a_file = key.endswith(("_file", "_dir")) and "/" in value
        return bool(value and key.lstrip("_") == "name_or_path") or names_a_file or bool(_PATH.match(value))

    def without_paths(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if not is_a_path(key, value)}

    for file in (file for file in export.iterdir() if matches(file, _SETTINGS)):
        with suppress(ValueError):  # an export must not fail for a damaged file of its base
            text = file.read_bytes()
            if (settings := json.loads(text, object_pairs_hook=without_paths)) != json.loads(text):
                file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

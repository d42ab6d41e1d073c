"""The base's files that are not weights, such as its licence, its image processor's settings and tokenizer.model."""

import shutil
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from config import Config

WEIGHTS = [
    *(f"*.{end}" for end in "safetensors bin pt pth ckpt h5 msgpack ot onnx onnx_data gguf tflite npz".split()),  # noqa: SIM905
    *("*.index.json", "adapter_config.json", "hf_quant_config.json"),
]
TEMPLATES = ["chat_template*"]
TOKENIZER = [
    *TEMPLATES,
    *("*token*", "vocab*", "merges.txt", "*.model", "*.model.v*", "*.spm", "tekken.json", "emoji.json"),
]


def matches(file: Path, patterns: list[str]) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in patterns)


def listed(name: str) -> list[Path]:
    """Those at the top of its folder."""
    folder = Path(name)
    if not folder.is_dir():
        with suppress(Exception):  # without the hub, what is in the cache has to do: an export must not fail
            snapshot_download(name, ignore_patterns=["*/*", *WEIGHTS])
        known = (cached_file(name, file, local_files_only=True, _raise_exceptions_for_missing_entries=False,
                             _raise_exceptions_for_connection_errors=False)
                 for file in ("config.json", "tokenizer_config.json"))  # fmt: skip
        if not (found := next(filter(None, known), None)):
            return []
        folder = Path(found).parent
    return [file for file in folder.iterdir() if file.is_file() and not matches(file, [".*", *WEIGHTS])]


def copy(cfg: Config, folder: Path) -> None:
    """Beside what the export has written. Nothing comes of weights or of a tokenizer that the run did not use."""
    files = [] if cfg.from_scratch else [file for file in listed(cfg.base) if not matches(file, TOKENIZER)]
    if not cfg.trains_tokenizer:
        files += [file for file in listed(cfg.tokenizer or cfg.base) if matches(file, TOKENIZER)]
    for file in files:
        if not (folder / file.name).exists() and not (cfg.chat_template and matches(file, TEMPLATES)):
            shutil.copyfile(file, folder / file.name)

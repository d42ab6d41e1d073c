"""A model is known by its content: a hash of its config and its weights, whatever its name or place."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from errors import UserError
from modeling import files
from reading.adapters import adapter_settings
from system import checksums, hub

# These say where a model is and what saved it, and change nothing that it computes.
_LABELS = ("_name_or_path", "transformers_version", "base_model_name_or_path", "revision", "peft_version")


def of(name: str, revision: str | None = None) -> str | None:
    """Of a whole model, or of an adapter without its base. None if there is neither.

    Files on the Hub are downloaded. If that fails it raises, since a hash of the rest would name another model.
    """
    try:
        if settings := adapter_settings(name):
            weights = sorted(Path(name).glob("adapter_model.*"))
            settings |= {key: sorted(map(str, value)) for key, value in settings.items() if isinstance(value, list)}
        else:
            settings = json.loads(Path(hub.fetch(name, "config.json", revision) or "").read_bytes())
            weights = _weights(name, settings.get("transformers_weights"), revision)
        facts = [{key: value for key, value in settings.items() if key not in _LABELS}]
        digests = list(map(checksums.remembered_sha256, weights))
    except (OSError, ValueError, AttributeError):
        return None
    return hashlib.sha256(json.dumps([facts, digests], sort_keys=True).encode()).hexdigest()


def _weights(name: str, named_by_config: str | None, revision: str | None) -> list[Path]:
    """A script may build a model that has no weights. If a folder's are damaged, loading them will say so."""
    with suppress(UserError if Path(name).is_dir() else files.NoWeights):
        return list(map(Path, files.fetch_weights(name, named_by_config, revision=revision)))
    return []


def revision_of(name: str, wanted: str | None = None) -> str | None:
    """The commit that a name on the Hub stands for now, or that a branch or a tag of it does."""
    for file in () if Path(name).expanduser().exists() else ("config.json", "tokenizer_config.json"):
        if path := hub.fetch_optional(name, file, wanted):
            return Path(path).parent.name
    return None

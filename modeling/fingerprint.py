"""A model is known by its content: a hash of its config and its weights, whatever its name or place."""

import errno
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from config import ModelSpec
from errors import UserError
from flags.checks import BUILT_IN
from modeling import files
from reading.adapters import adapter_settings
from system import checksums, hub

# These say where a model is and what saved it, and change nothing that it computes.
_LABELS = ("_name_or_path", "transformers_version", "base_model_name_or_path", "revision", "peft_version")


def of(name: str, revision: str | None = None) -> str | None:
    """Hash a whole model, or an adapter without its base. Return None if the name is neither.

    Files on the Hub are downloaded. If that fails it raises, since a hash of the rest would name another model.
    """
    try:
        settings, weights = contents(name, revision)
        facts = {key: value for key, value in settings.items() if key not in _LABELS}
        return _hash([[facts], list(map(checksums.remembered_sha256, weights))])
    except (OSError, ValueError, AttributeError):
        return None


def contents(name: str, revision: str | None = None) -> tuple[dict[str, Any], list[Path]]:
    """The settings and the weight files that a fingerprint covers."""
    if settings := adapter_settings(name):
        settings |= {key: sorted(map(str, value)) for key, value in settings.items() if isinstance(value, list)}
        return settings, sorted(Path(name).glob("adapter_model.*"))
    settings = json.loads(_config_file(name, revision).read_bytes())
    return settings, _weights(name, settings.get("transformers_weights"), revision)


def of_the_config(spec: ModelSpec, digests: Sequence[str] = ()) -> str:
    """The fingerprint of a model that is trained from scratch, and so takes nothing but the config from --model."""
    if spec.model == BUILT_IN:
        return hashlib.sha256(BUILT_IN.encode()).hexdigest()
    settings = json.loads(_config_file(spec.base, spec.revision(spec.base)).read_bytes())
    return _hash([{key: value for key, value in settings.items() if key not in _LABELS[:2]}, *digests])


def matches(spec: ModelSpec, identity: str) -> bool:
    """Whether this is the model that a checkpoint's identity names, whichever release wrote the checkpoint."""
    if spec.from_scratch:
        return identity == of_the_config(spec)
    if identity == " ".join(str(of(name, spec.revision(name))) for name in dict.fromkeys((spec.model, spec.base))):
        return True
    # The first three releases took one hash of the base's config, its weights and an adapter's weights.
    folder = _config_file(spec.base, spec.revision(spec.base)).parent
    weights = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    weights += sorted(Path(spec.model).glob("adapter_model.*")) if spec.base != spec.model else []
    return identity == of_the_config(spec, list(map(checksums.remembered_sha256, weights)))


def _hash(facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _config_file(name: str, revision: str | None) -> Path:
    if not (path := hub.fetch(name, "config.json", revision)):
        raise FileNotFoundError(errno.ENOENT, "No such file", f"{name}/config.json")
    return Path(path)


def _weights(name: str, named_by_config: str | None, revision: str | None) -> list[Path]:
    """List a model's weight files. A script's model may have none, and a folder's damaged ones fail when loaded."""
    with suppress(UserError if Path(name).is_dir() else files.NoWeights):
        return list(map(Path, files.fetch_weights(name, named_by_config, revision=revision)))
    return []


def revision_of(name: str, wanted: str | None = None) -> str | None:
    """Find the commit that a name on the Hub stands for now, or that its branch or tag `wanted` does."""
    if Path(name).expanduser().exists():
        return None
    for file in ("config.json", "tokenizer_config.json"):
        if path := hub.fetch_optional(name, file, wanted):
            return Path(path).parent.name
    return None

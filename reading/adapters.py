"""What a LoRA adapter's folder says about itself."""

import json
from pathlib import Path
from typing import Any

from errors import UserError


def adapter_settings(model: str) -> dict[str, Any]:
    """Read adapter_config.json if `model` is an adapter's folder. For any other model the result is empty."""
    file = Path(model, "adapter_config.json")
    if not file.is_file() or file.with_name("config.json").exists():
        return {}
    try:
        settings = dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"{file} is damaged ({error}); restore it") from None
    if settings.get("peft_type") != "LORA" or not settings.get("base_model_name_or_path"):
        raise UserError(f"{file} is not of a LoRA adapter that names its base; merge it, and name the merged model")
    return settings

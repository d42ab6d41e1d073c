"""What earlier releases stored, in the form that today's code reads. The files themselves stay as they are."""

from typing import Any

_FIRST_SETTINGS = {"rules": 1, "vocabulary": 0, "token_rows": [], "pin": []}
_FIRST_STATE = {"reading": {"version": 1}, "origin": {"models": {}}, "chat": None, "plateau": {}}


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state.json or a summary.json, with every key that has been added since it was written."""
    if "settings" not in record:
        return record
    settings = _FIRST_SETTINGS | record["settings"]
    if not settings.get("lora"):  # then it is only the default of that time
        settings["lora_targets"] = ["auto"]
    return _FIRST_STATE | record | {"settings": settings}

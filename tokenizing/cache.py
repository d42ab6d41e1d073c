"""The cache on disk: folders named by a hash of what they were made from, and built again if they are not whole."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from runtime import storage


def entry(key: list[Any], build: Callable[[Path], None]) -> Path:
    """The folder for this key, which `build` fills if it is not there, or not whole."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hometrain"
    root = Path(os.environ.get("HOMETRAIN_CACHE") or home)
    root.mkdir(parents=True, exist_ok=True)
    folder = root / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "sizes").is_file() or (folder / "sizes").read_text() != sizes(folder):
            shutil.rmtree(folder, ignore_errors=True)
            with storage.folder_aside(folder) as aside:
                build(aside)
                (aside / "sizes").write_text(sizes(aside))
                storage.publish(aside, folder)
    return folder


def sizes(folder: Path) -> str:
    return str({path.name: path.stat().st_size for path in sorted(folder.glob("*.*"))})

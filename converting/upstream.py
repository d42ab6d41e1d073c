"""llama.cpp's own converters, for the families that families.py lacks."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from converting.source import Unsupported
from errors import UserError
from system import console

MODEL, ADAPTER = "convert_hf_to_gguf.py", "convert_lora_to_gguf.py"


def find(script: str, checkout: Path | None, why: Unsupported) -> Path:
    """Find llama.cpp's script: in the user's folder, on the PATH, or in the checkout that llama-server was built in."""
    if checkout:
        if not (checkout / script).is_file():
            raise UserError(f"there is no {script} in {checkout}; give --llama-cpp a clone of llama.cpp")
        return checkout / script
    built = Path(server).resolve().parents[:3] if (server := shutil.which("llama-server")) else ()
    for place in (shutil.which(script), *(folder / script for folder in built)):
        if place and Path(place).is_file():
            return Path(place)
    raise UserError(
        f"{why} is not converted here, but llama.cpp's converter may know it; "
        "clone github.com/ggml-org/llama.cpp, and run this command again with --llama-cpp and the clone's folder"
    )


def run(script: Path, folder: Path, kind: str, target: Path, *more: str) -> None:
    console.row(kind, f"{script} is at work")
    command = [sys.executable, script.absolute(), folder.absolute(), "--outtype", kind, "--outfile", target.absolute()]
    done = subprocess.run([*map(str, command), *more], capture_output=True, text=True, errors="replace")
    if done.returncode or not target.exists():
        said = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        raise UserError(
            f"{script.name} failed ({said[-1][:300]}); update llama.cpp and install any package that it names, "
            "or run the model with generate.py"
        )


def run_on_model(script: Path, folder: Path, template: str | None, kind: str, target: Path) -> None:
    """Run the converter on a folder of links to the model's files, in which `template` is the chat template."""
    with tempfile.TemporaryDirectory() as temporary:
        (links := Path(temporary, folder.resolve().name)).mkdir()
        for file in folder.iterdir():
            if not (template and file.name == "chat_template.jinja"):
                (links / file.name).symlink_to(file.resolve())
        if template:
            (links / "chat_template.jinja").write_text(template, encoding="utf-8")
        run(script, links, kind, target)

"""The installed `hometrain` command: launch.py, or generate.py for `hometrain generate`."""

import os
import sys
from pathlib import Path

if not __package__:  # installed, it is hometrain.cli, and its neighbours are not on the path
    import runtime.moved  # noqa: F401  (keeps released module names importable)


def main() -> None:
    # Run by path, the scripts find each other as in a checkout, and nothing in the current folder can shadow them.
    script, flags = ("generate.py", sys.argv[2:]) if sys.argv[1:2] == ["generate"] else ("launch.py", sys.argv[1:])
    os.execv(sys.executable, [sys.executable, str(Path(__file__).with_name(script)), *flags])

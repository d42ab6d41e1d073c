"""The installed `hometrain` command: launch.py, or the script that its first word names."""

import os
import sys
from pathlib import Path

SCRIPTS = {"generate": "generate.py", "gguf": "to_gguf.py", "compare": "compare.py", "make-chats": "make_chats.py"}


def main() -> None:
    # Run by path, the scripts find each other as in a checkout, and nothing in the current folder can shadow them.
    words = sys.argv[1:]
    script, flags = (SCRIPTS[words[0]], words[1:]) if words and words[0] in SCRIPTS else ("launch.py", words)
    os.execv(sys.executable, [sys.executable, str(Path(__file__).with_name(script)), *flags])

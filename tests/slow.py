"""train_ddp.py with one part made slow, so that a test can signal it there: slow.py PART [flags].

It touches the file `reached` on getting there, and is slow only while the file `slow` exists.
"""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import checkpoint
import train_ddp
from model import LanguageModel
from tokenizing import tokens


def slowed(function, seconds, applies=lambda *args: True):
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        if applies(*args) and Path("slow").exists():
            Path("reached").touch()
            time.sleep(seconds)
        return result

    return wrapper


part = sys.argv.pop(1)
if part == "step":
    LanguageModel.forward = slowed(
        LanguageModel.forward, 2, lambda model, micro, *_: model.training and len(micro.where)
    )
elif part == "micro-batch":
    LanguageModel.forward = slowed(LanguageModel.forward, 60, lambda *_: os.environ["RANK"] == "1")
elif part == "evaluation":
    LanguageModel.forward = slowed(LanguageModel.forward, 2, lambda model, *_: not model.training)
elif part == "row":
    LanguageModel.forward = slowed(LanguageModel.forward, 99, lambda model, *_: not model.training)
elif part == "tokenizing":
    tokens.encode = slowed(tokens.encode, 7)
elif part == "save":
    checkpoint.save_file = slowed(checkpoint.save_file, 60)
train_ddp.main()

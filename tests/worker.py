"""One rank of a pool: joins the process groups once, then runs whatever the tests send."""

import gc
import importlib
import io
import json
import os
import sys
import time
import traceback
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import config
import control
import storage
import train_ddp


def train(ranks, flags, **entries):
    """A run, with some entries of the strategy replaced by a test's own."""
    train_ddp.train(config.parse(flags), ranks, replace(train_ddp.PLAIN_DDP, **entries))


def main(folder, flags):
    peers = control.Peers(*(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")), 120)
    ranks = train_ddp.connect(config.parse(flags), peers)
    gc.freeze()  # or every gc.collect() of a run walks through all of torch
    for number in count():
        while not (folder / f"job-{number}").exists():
            time.sleep(0.05)
        module, name, arguments = json.loads((folder / f"job-{number}").read_text())
        result = {}
        with redirect_stdout(io.StringIO()) as output:
            try:
                result["value"] = getattr(importlib.import_module(module), name)(ranks, *arguments)
            except Exception as error:
                result["error"] = control.explain(error)
                result["traceback"] = traceback.format_exc()
        storage.write_text(folder / f"result-{number}-{ranks.rank}", json.dumps(result | {"output": output.getvalue()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

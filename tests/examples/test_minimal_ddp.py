"""The script to lift: alone in a folder, it trains as train_ddp.py does."""

import re
import shutil

import pytest
import reference
from harness import ROOT, assert_close_weights, column, torchrun


def test_it_gives_train_ddps_losses_and_resumes_on_other_ranks(start, pool, model, text, tmp_path):
    """An epoch ends on a batch of one row, so that a rank has none, and the text on a short row."""
    script = shutil.copy(ROOT / "examples" / "minimal_ddp.py", tmp_path)
    rows = reference.cut(reference.stream(model("gpt2"), text), 16)
    flags = (
        "--model",
        model("gpt2"),
        "--data",
        text,
        f"--seq-len 16 --batch-size {len(rows) - 1} --lr 1e-3 --max-steps 12",
    )
    full = pool(1).train(tmp_path / "full", *flags, "--val-fraction 0")

    (tmp_path / "killed.py").write_text(
        "import os, runpy, torch\nsave = torch.save\n"
        "torch.save = lambda state, file: (save(state, file), state['step'] < 10 or os._exit(9))\n"
        f"runpy.run_path({script!r}, run_name='__main__')"
    )
    env = {"CUDA_VISIBLE_DEVICES": ""}
    first = start(torchrun(2, tmp_path / "killed.py", *flags, "--save-every 5 --out out"), env=env)
    assert first.wait() == 1
    second = start(torchrun(3, tmp_path / "minimal_ddp.py", *flags, "--out out"), env=env).succeed()
    for output, steps in ((first.output, range(1, 11)), (second, range(6, 13))):
        printed = {int(step): float(loss) for step, loss in re.findall(r"(?m)^step (\d+)  loss (\S+)$", output)}
        assert printed == pytest.approx({step: column(full, "loss")[step - 1] for step in steps}, abs=1e-4)
    assert_close_weights(*(reference.load(out / "model").state_dict() for out in (tmp_path / "out", full)))

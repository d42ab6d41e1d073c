"""The runs of the first release go on. Never make the files in tests/release/ again."""

import json
import os
import shutil
from datetime import datetime
from unittest import mock

import pytest
import torch
from harness import ROOT, column, metrics, weights, words
from safetensors.torch import load_file
from worker import train

STORED, MODEL = ROOT / "tests" / "release", ROOT / "tests" / "format1"
TEXT = (
    "--model",
    MODEL,
    "--data",
    MODEL / "text.txt",
    "--seq-len 16 --batch-size 4 --max-steps 8 --lr 1e-3 --device cpu",
)


def assert_as_released(out, name):
    torch.testing.assert_close(weights(out), load_file(STORED / name / "final.safetensors"), rtol=0, atol=1e-4)
    assert column(out, "loss") == pytest.approx(json.loads((STORED / name / "losses.json").read_text()), rel=1e-5)


def test_a_run_that_it_paused_goes_on(pool, tmp_path):
    out = shutil.copytree(STORED / "text" / "run", tmp_path / "run")
    assert len(metrics(out)) == 3
    assert_as_released(pool(2).train(out, *TEXT), "text")
    assert "from step 3" in pool(2).output and "changed" not in pool(2).output


def in_a_cache_of_its_own(ranks, flags, cache):
    with mock.patch.dict(os.environ, HOMETRAIN_CACHE=cache):
        train(ranks, flags)


@pytest.mark.parametrize(("name", "data"), [("chats", "chats.jsonl"), ("prose", "prose")])
@pytest.mark.long(but_every=2)
def test_a_run_that_it_misread_goes_on_as_it_began_with_no_cache(pool, tmp_path, name, data):
    """Its tokenizer adds BOS, and its template has a date. The chats have a false row, a call and reasoning, and the
    prose a question with its answer, a spaced table and Hungarian that was taken for Windows-1252."""
    out = shutil.copytree(STORED / name / "run", tmp_path / "run")
    noon = datetime.fromisoformat((STORED / "made").read_text().strip()).timestamp()
    os.utime(out / "run.json", (noon + 86400, noon + 86400))  # a day after its tokens were made
    flags = words(
        *TEXT,
        "--tokenizer",
        STORED / "tokenizer",
        "--data",
        STORED / name / data,
        "--from-scratch --val-fraction 0 --seq-len 96",
    )
    for number, pause in enumerate(["--stop-after 5", ""]):
        pool(2).call(in_a_cache_of_its_own, [*flags, *words(pause, "--out", out)], tmp_path / f"cache-{number}")
        assert "the first release began this run" in pool(2).output
        os.utime(out / "run.json", (0, 0))  # from now on, the checkpoint knows
    assert_as_released(out, name)
    if name == "chats":  # a new run reads them rightly; the prose it refuses, as half of it is a conversation
        pool(2).call(in_a_cache_of_its_own, [*flags, *words("--overwrite --out", out)], tmp_path / "cache-1")
        assert "first release" not in pool(2).output and "rows labelled false: 1" in pool(2).output

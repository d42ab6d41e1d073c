"""The runs and the flags of the second release (286a8f6) still work. Never make the files in tests/release2/ again.

That release made them on two ranks, in that folder, with the flags in runs.json. Each run has the losses and the
final weights of its 8 steps taken in one go, and most have run/, the same run paused after step 4.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, checkpoints, column, metrics, summary
from safetensors.torch import load_file

import compare
import config
import generate
import launch
import to_gguf

STORED = ROOT / "tests" / "release2"


def stored(name):
    return json.loads((STORED / name).read_text())


RUNS = stored("runs.json")
# How far another CPU may move a run: its losses, and its weights as a share of how far training moved them.
# A last bit can tip a rounding to bf16 or to 2 bits. Other kernels moved --lean by 6e-5 and 0.002, while losing its
# moments moves it by 0.01 and 0.1; losing what --outer-bits had left unsent moves that run by 6e-4 and 0.07.
ROUNDING = {"lean": (1e-3, 0.03), "local": (1e-5, 0.005), "outer_bits": (1e-4, 0.02)}
FP32 = (1e-5, 1e-3)


def flags(name):
    inputs = {"llama", "mixtral", "text.txt", "chats.jsonl", "pairs.jsonl"}
    inputs |= {"notes", "notes/page.html", "transcripts.jsonl", "opens_thought.jinja", "unigram"}
    return [STORED / word if word in inputs else word for word in RUNS[name].split()]


def assert_as_released(out, name):
    of_losses, of_weights = ROUNDING.get(name, FP32)
    for key, file in (("loss", "losses.json"), ("val_loss", "val_losses.json")):
        assert column(out, key) == pytest.approx(stored(f"{name}/{file}"), rel=of_losses)
    released = load_file(STORED / name / "final.safetensors")
    if name == "qlora":  # the merge would hide the adapters behind the base's weights
        ours, start = (load_file(run / "adapter/adapter_model.safetensors") for run in (out, STORED / name / "run"))
    else:
        ours = load_file(out / "model/model.safetensors")
        start = load_file(STORED / ("mixtral" if name == "balance" else "llama") / "model.safetensors")
    assert {key: (t.shape, t.dtype) for key, t in ours.items()} == {k: (t.shape, t.dtype) for k, t in released.items()}

    def distance(weights):
        return float(torch.cat([(weights[key].float() - t.float()).flatten() for key, t in released.items()]).norm())

    assert distance(ours) <= of_weights * distance(start)


# That release got the tokens of these runs wrong. They go on as they began, and are now told of it.
WARNINGS = {
    "transcripts": ["a chat template's markers"],
    "thinker": ["the release that began this run lays out replies", "the chat template's markers are no tokens"],
    "mislabelled": ["the release that began this run splits text", "numbers its"],
}


@pytest.mark.parametrize("name", ["dpo", "lean", "qlora", "mix", "outer_bits", "balance", "files", *WARNINGS])
@pytest.mark.long(but_every=5)
def test_a_run_that_it_paused_goes_on(pool, tmp_path, name):
    out = shutil.copytree(STORED / name / "run", tmp_path / "run")
    assert checkpoints(out) == [4] and metrics(out)[-1]["step"] == 4
    pool(2).train(out, *flags(name), "--samples 0")
    assert "from step 4" in pool(2).output
    notes, expected = re.findall("^(?:changed|reset|warning).*", pool(2).output, re.MULTILINE), WARNINGS.get(name, [])
    assert len(notes) == len(expected) and all(each in "".join(notes) for each in expected), pool(2).output
    assert all(note.startswith("warning: ") for note in notes), pool(2).output
    assert_as_released(out, name)
    then, now = stored(f"{name}/run/summary.json"), summary(out)
    assert now.keys() >= then.keys() and now["settings"].keys() >= then["settings"].keys()
    before, after = ({key for row in metrics(out, "step") if row["step"] == step for key in row} for step in (4, 8))
    assert after >= before


@pytest.mark.parametrize(("name", "way"), [("dpo", ""), ("balance", ""), ("plain", "--pipeline 2"), ("local", "")])
@pytest.mark.long
def test_its_commands_train_to_the_same_weights(pool, tmp_path, name, way):
    assert_as_released(pool(2).train(tmp_path, *flags(name), way, "--samples 0"), name)


PARSERS = {
    "train_ddp": config.make_parser,
    "launch": lambda: launch.add_flags(config.make_parser()),
    "generate": generate.make_parser,
    "to_gguf": to_gguf.make_parser,
    "compare": compare.make_parser,
}


def flags_of(parser):
    def plain(value):
        return list(value) if isinstance(value, tuple) else str(value) if isinstance(value, Path) else value

    return {
        name: {"default": plain(action.default), "nargs": action.nargs, "choices": list(action.choices or [])}
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


@pytest.mark.parametrize("command", PARSERS)
def test_every_flag_is_still_there_with_its_default_and_its_choices(command, monkeypatch):
    for variable in ("MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(variable, raising=False)
    now = flags_of(PARSERS[command]())
    for name, then in stored("flags.json")[command].items():
        default = ["auto"] if name == "--lora-targets" else then["default"]  # CHANGELOG.md has this one change
        assert (now[name]["default"], now[name]["nargs"]) == (default, then["nargs"]), name
        assert set(now[name]["choices"]) >= set(then["choices"]), name
        assert then["choices"] or not now[name]["choices"], name


def test_a_new_runs_summary_has_every_setting_that_it_had(pool, tmp_path):
    assert_as_released(pool(2).train(tmp_path, *flags("plain")), "plain")
    assert summary(tmp_path)["settings"].keys() >= set(stored("settings.json"))

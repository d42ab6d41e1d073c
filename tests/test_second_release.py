"""What the second release (286a8f6) gave to users keeps working. Never make the files in tests/release2/ again.

That release made them on two ranks, in that folder, with the flags in runs.json. Each run has the losses and the
final weights of its 8 steps taken in one go, and most have run/, the same run paused after step 4.
"""

import dataclasses
import importlib
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, checkpoints, column, copy_with_every_folder, metrics, python, summary, torchrun
from safetensors.torch import load_file
from test_release import assert_takes_the_same_arguments

import compare
import config
import generate
import launch
import to_gguf

STORED = ROOT / "tests" / "release2"


def stored(name):
    return json.loads((STORED / name).read_text())


RUNS = stored("runs.json")
# By module: each name, and a callable's parameters. Those after * are keyword-only, and = marks one with a default.
NAMES = stored("names.json")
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
def test_a_run_that_it_paused_goes_on(pool, tmp_path, name):
    out = shutil.copytree(STORED / name / "run", tmp_path / "run")
    assert checkpoints(out) == [4] and metrics(out)[-1]["step"] == 4
    pool(2).train(out, *flags(name))
    assert "from step 4" in pool(2).output
    notes, expected = re.findall("^(?:changed|reset|warning).*", pool(2).output, re.MULTILINE), WARNINGS.get(name, [])
    assert len(notes) == len(expected) and all(each in "".join(notes) for each in expected), pool(2).output
    assert all(note.startswith("warning: ") for note in notes), pool(2).output
    assert_as_released(out, name)
    then, now = stored(f"{name}/run/summary.json"), summary(out)
    assert now.keys() >= then.keys() and now["settings"].keys() >= then["settings"].keys()
    before, after = ({key for row in metrics(out, "step") if row["step"] == step for key in row} for step in (4, 8))
    assert after >= before


@pytest.mark.parametrize(
    ("release", "name", "way"),
    [
        ("release2", "plain", ""),
        ("release2", "dpo", ""),
        ("release2", "balance", ""),
        ("release2", "plain", "--pipeline 2"),
        ("release2", "local", ""),
        ("release", "dpo", ""),
    ],
)
@pytest.mark.long(but_every=6)
def test_a_users_copy_of_its_train_ddp_trains_to_the_same_weights(start, tmp_path, release, name, way):
    copy = copy_with_every_folder(tmp_path / "copy")
    shutil.copy(ROOT / "tests" / release / "train_ddp.py.txt", copy / "my_train.py")
    start(torchrun(2, copy / "my_train.py", *flags(name), way, "--out out")).succeed()
    assert_as_released(tmp_path / "out", name)


def member(owner, name):
    """A dataclass's field is no attribute of its class unless it has a plain default."""
    if dataclasses.is_dataclass(owner) and name in {field.name for field in dataclasses.fields(owner)}:
        return None
    return getattr(owner, name)


@pytest.mark.parametrize("module", NAMES)
def test_every_name_is_still_there_and_takes_the_same_arguments(module):
    home = importlib.import_module(module)
    for name, released in NAMES[module].items():
        found = home
        for part in name.split("."):
            found = member(found, part)
        if released is not None:
            assert_takes_the_same_arguments(found, [word.rstrip("=") for word in released if word != "*"], name)
            now = inspect.signature(found).parameters
            optional = [now[word[:-1]] for word in released if word.endswith("=")]
            assert all(p.default is not p.empty for p in optional), name
            by_position = released[: released.index("*")] if "*" in released else released
            assert all(now[word.rstrip("=")].kind != inspect.Parameter.KEYWORD_ONLY for word in by_position), name


FIRST_IMPORTS = """
import gc, json, os, pathlib, sys, traceback
import chardet, peft, torch.distributed.fsdp, torch.distributed.optim, torch.distributed.pipelining, transformers

root, programs = sys.argv[1], json.loads(pathlib.Path(sys.argv[2]).read_text())
sys.path.insert(0, root)
ours = {path.stem for path in pathlib.Path(root).glob("*.py")}
ours |= {path.parent.name for path in pathlib.Path(root).glob("*/__init__.py")}
assert ours.isdisjoint(sys.modules)
gc.freeze()
for program in programs:
    if not os.fork():
        try:
            exec(program, {})
            print("works:", program, flush=True)
        except BaseException:
            traceback.print_exc(limit=-2)
        os._exit(0)
    os.wait()
"""


@pytest.mark.long
def test_any_of_its_modules_can_be_a_programs_first_import(start, tmp_path):
    """Each program is a fork of an interpreter that has the libraries, and nothing of ours."""
    programs = []
    for module, names in NAMES.items():
        name = next((name for name in names if "." not in name), "__name__")
        programs.append(f"from {module} import {name}; import {module}; {module}.{name}")
        if "." in module:
            folder, file = module.split(".")
            programs.append(f"from {folder} import {file}; {file}.{name}")
    (tmp_path / "programs.json").write_text(json.dumps(programs))
    (tmp_path / "first.py").write_text(FIRST_IMPORTS)
    env = {"HIDDEN_PACKAGES": "", "PYTHONDONTWRITEBYTECODE": ""}  # or each fork would compile our files anew
    output = start(python(tmp_path / "first.py", ROOT, tmp_path / "programs.json"), env, cold=True).succeed(400)
    assert not [program for program in programs if f"works: {program}\n" not in output], re.sub("works.*\n", "", output)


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

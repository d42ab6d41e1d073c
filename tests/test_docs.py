"""The manual is true: its flags exist, its links lead somewhere, and the tutorial's changes train."""

import importlib
import pkgutil
import re
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from dataclasses import make_dataclass
from functools import partial

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from harness import ROOT, column, copy_of_the_checkout, python, summary, torchrun, weights, words

import cli
import config
import launch
from system import failures

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
COMMANDS = {word: script for word, script in cli.SCRIPTS.items() if (ROOT / script).exists()}


def flags_in(text):
    return {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--[a-z][a-z0-9_-]*", text)}


def flags_of(parser):
    return {flag for action in parser._actions for flag in action.option_strings if flag.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_and_link_in_the_docs_exists(page):
    text, known = page.read_text(), flags_of(launch.add_flags(config.make_parser()))
    for script in COMMANDS.values():
        known |= flags_of(importlib.import_module(script.removesuffix(".py")).make_parser())
    if page.name == "gguf.md":  # llama.cpp's, in the commands that it prints
        known |= flags_in((ROOT / "to_gguf.py").read_text())
    text = re.sub(r"`(hf|vllm|lms) [^`]*`", "", text)  # other programs' commands
    for script in re.findall(r"bench/\w+\.py", text.replace("gpu.sh", "gpu.py")):
        known |= flags_in(" ".join(re.findall(r'add_argument\("--[\w-]+', (ROOT / script).read_text())))
    known |= {"--quick", "--all"} | {
        f"--{name}" for name in re.findall(r"(?m)^\+    (\w+): .* = flag", text)
    }  # the reader's own
    assert flags_in(text) <= known
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_flags_page_has_every_flag():
    assert flags_of(launch.add_flags(config.make_parser())) <= flags_in((ROOT / "docs" / "flags.md").read_text())


def listed_by(parse, flag, capsys):
    with pytest.raises(SystemExit) as ended:
        parse([flag])
    assert ended.value.code == 0
    return set(re.findall(r"(?m)^  (--[\w-]+)", capsys.readouterr().out)) - {"--help-all"}


def test_help_lists_the_common_flags_and_help_all_every_flag(capsys):
    for parse, parser in (config.parse, config.make_parser()), (launch.parse, launch.add_flags(config.make_parser())):
        common = listed_by(parse, "--help", capsys)
        assert {"--model", "--data", "--lora", "--epochs", "--out"} <= common and len(common) <= 17
        assert listed_by(parse, "-h", capsys) == common
        assert listed_by(parse, "--help-all", capsys) == flags_of(parser) - {"--help", "--help-all"}
        assert set(map(config.spelling, parser.advanced)) <= flags_of(parser)


def test_help_lists_a_flag_that_the_reader_adds(capsys, monkeypatch):
    added = ("smoothing", float, config.flag("training", 0.0, "label smoothing"))
    monkeypatch.setattr(config, "Config", make_dataclass("Config", [added], bases=(config.Config,), frozen=True))
    assert "--smoothing" in listed_by(config.parse, "--help", capsys)


@pytest.mark.parametrize("flag", ["-h", "--help", "--help-all"])
def test_only_one_rank_prints_help(flag, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train_ddp.py", flag])
    monkeypatch.setattr(failures, "leave", sys.exit)
    monkeypatch.setattr(failures.console, "make_safe", lambda: None)  # it would change this process's streams
    for rank in "01":
        for name in "RANK", "LOCAL_RANK":
            monkeypatch.setenv(name, rank)
        with pytest.raises(SystemExit), failures.flag_errors_printed_once():
            config.parse([flag])
    assert capsys.readouterr().out.count("usage:") == 1


def test_every_name_of_the_python_interface_exists_and_its_example_trains(start, job, tmp_path):
    page = (ROOT / "docs" / "python.md").read_text()
    cells = [line.split("|")[1] for line in page.splitlines() if line.startswith("| `")]
    names = re.findall(r"`([\w.]+)`", " ".join(cells))
    assert len(names) > 30 and all(pkgutil.resolve_name(name) for name in names)
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "mine.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{example}")
    output = start(python(tmp_path / "mine.py", *job, "--max-steps 2 --out out")).succeed()
    assert f"2 {column(tmp_path / 'out', 'loss')[1]}\n" in output


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


@pytest.mark.parametrize("way", ["", "--shard model", "--pipeline 2"])
@pytest.mark.long(but_every=3)
def test_your_own_flag_data_and_objective(start, job, model, tmp_path, way):
    copy = copy_of_the_checkout(tmp_path / "copy", *["techniques"] * bool(way))  # plain training needs none
    (copy / "objectives" / "smoothing.py").write_text(blocks("python")[0])
    for name, context, added in re.findall(r"--- (\S+)\n (.*\n)((?:\+.*\n)+)", "".join(blocks("diff"))):
        source = (copy / name).read_text()
        assert source.count(context) == 1
        (copy / name).write_text(source.replace(context, context + re.sub(r"(?m)^\+", "", added)))
    notes = [tiny.text(2, seed) for seed in range(3)]
    with closing(sqlite3.connect(tmp_path / "notes.db")) as database, database:
        database.execute("create table notes (body)").executemany("insert into notes values (?)", zip(notes))
    flags = "--data notes.db --val-fraction 0 --seq-len 128 --max-steps 2 --out out"
    first = partial(torchrun, 2) if way else python
    start(first(copy / "train_ddp.py", *job, flags, way, "--smoothing 0.1 --stop-after 1")).succeed()
    resumed = start(python(copy / "train_ddp.py", *job, flags, "--smoothing 0.2")).succeed()
    assert "changed    --smoothing from 0.1 to 0.2" in resumed

    tokenizer = tiny.tokenizer()
    ids = torch.tensor([i for note in notes for i in [*tokenizer.encode(note), tokenizer.eos_token_id]])
    logits = reference.load(model("gpt2"))(ids[None, :-1]).logits[0]
    smoothed, plain = (F.cross_entropy(logits, ids[1:], label_smoothing=amount).item() for amount in (0.1, 0))
    assert column(tmp_path / "out", "loss")[0] == pytest.approx(smoothed, rel=1e-5) != plain


def test_your_own_module(pool, text, tmp_path):
    (tmp_path / "gru").mkdir()
    (tmp_path / "gru" / "gru.py").write_text(blocks("python")[1])
    (tmp_path / "gru" / "config.json").write_text(*blocks("json"))
    flags = "--trust-remote-code --from-scratch --tokenizer char --seq-len 16 --max-steps 40 --lr 3e-2"
    out = pool(2).train(tmp_path / "out", "--model", tmp_path / "gru", "--data", text, flags)
    before, *_, after = column(out, "val_loss")
    assert after < 0.7 * before
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out / "model", trust_remote_code=True)
    torch.testing.assert_close(loaded.state_dict(), weights(out))


@pytest.mark.long
def test_the_installed_command_works_from_a_folder_with_its_own_data_py(start, job, tmp_path):
    copy = copy_of_the_checkout(tmp_path / "copy", "techniques", "pyproject.toml", "requirements.txt", "README.md")
    pip, site = [sys.executable, "-m", "pip", "--isolated", "-q"], tmp_path / "site"
    subprocess.run([*pip, *words("wheel --no-index --no-deps --no-build-isolation -w", tmp_path, copy)], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"hometrain"}
    subprocess.run([*pip, *words("install --no-index --no-deps --target", site, wheel)], check=True)
    shutil.rmtree(copy)
    for name in ("data", "model", "optim", "config"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong file')")

    command, env = site / "bin" / "hometrain", {"PYTHONPATH": str(site)}
    output = start(words(command, *job, "--max-steps 2 --compress bf16 --out out"), env=env).succeed()
    assert "try it with: hometrain generate out" in output and len(summary(tmp_path / "out")["peak_memory_mb"]) == 2
    assert "garden" in start(words(command, "generate out --prompt garden --max-new-tokens 3"), env=env).succeed()
    assert "ollama run out" in start(words(command, "gguf out"), env=env).succeed()
    assert {path.name for path in ROOT.glob("*.py")} <= {path.name for path in (site / "hometrain").iterdir()}

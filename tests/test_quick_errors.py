"""Help, and mistakes that need no model, are answered without importing torch, and as the ranks would answer."""

import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from harness import CASES, ROOT, Refused, words

import config
import launch
from corpus import Corpus
from errors import UserError
from planning import corpora
from planning.objective_choice import objective_for

pytestmark = pytest.mark.timeout(180)
LINE = '{"text": "the cat sees a dog"}\n'
FILES = {
    "broken.jsonl": LINE + "{oops\n",
    "unknown.jsonl": '{"a": 1, "b": 2}\n',
    "good.jsonl": LINE,
    "blank.txt": " \n",
    "lists.jsonl": '{"data": [{"text": "a secret"}, {"text": "another"}]}\n',
    "client0.jsonl": "{oops\n",
    "log.txt": (CASES / "line_export.txt").read_text(encoding="utf-8"),
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(corpora, "MOST_SECONDS", 60)
    for name, content in FILES.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    return tmp_path


def test_no_command_imports_torch_for_help_or_a_mistake(files):
    home = files / "home"  # with a .venv that runs this interpreter
    (home / ".venv" / "bin").mkdir(parents=True)
    for place in (home, home / ".venv"):
        shutil.copy(ROOT / "requirements.txt", place)
    shutil.copy(ROOT / "launch.sh", home)
    (home / "launch.py").symlink_to(ROOT / "launch.py")
    (home / ".venv" / "bin" / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (home / ".venv" / "bin" / "python").chmod(0o755)
    shell, command = ["bash", home / "launch.sh"], [sys.executable, "-c", "import cli; cli.main()"]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONPATH": str(ROOT)}
    for start, flags, said in [
        (shell, "--help", "usage"),
        (command, "--help-all", "usage"),
        (shell, "--data broken.jsonl", "error: broken.jsonl, line 2: not valid JSON"),
        (command, "--lr x", "error: .*--lr"),
        (command, "--data log.txt --cards 3090", "error: .*--speaker"),
        (command, "generate --help", "usage"),
        (command, "generate nowhere", "error: there is no model in nowhere; name a run, .* or a model on the Hub"),
        (command, "compare --help", "usage"),
        (command, "compare nowhere", "error: there is no run in nowhere"),
    ]:
        done = subprocess.run([*start, *flags.split()], env=env, capture_output=True, text=True, timeout=60)
        imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", done.stderr))
        assert "config" in imported and imported.isdisjoint({"torch", "transformers"}), flags
        output = done.stdout + re.sub(r"(?m)^import time:.*\n", "", done.stderr)
        assert re.match(said, output) and done.returncode == (said != "usage"), output
        assert said == "usage" or len(output.splitlines()) == 1


def test_the_launcher_has_the_ranks_own_words(pool, job, files):
    for flags in [
        *(
            f"--data {files}/{name}"
            for name in ("missing.txt", "broken.jsonl", "unknown.jsonl", "blank.txt", "log.txt")
        ),
        f"--data {files}/log.txt --speaker nobody",
        f"--data {files}/good.jsonl --val-data {files}/broken.jsonl",
        f"--data {files}/good.jsonl --val-data {files}/good.jsonl",
        f"--data {files}/good.jsonl --dpo 0.1",
        f"--data {files}/broken.jsonl --eval-only",
        f"--data {files}/lists.jsonl --noise-multiplier 1",
        f"--data {files}/client{{client}}.jsonl --federated --local-steps 1",
    ]:
        with pytest.raises(UserError) as early:
            corpora.check_early(config.parse(words(*job, flags)))
        with pytest.raises(Refused) as late:
            pool(1).train(files / "out", *job, flags)
        assert str(early.value) == str(late.value) and "a secret" not in str(early.value)


def test_it_refuses_nothing_that_the_ranks_may_accept(files, monkeypatch, capsys):
    for name, state in {
        "today": {"reading": {"version": Corpus.version}},
        "second": {"reading": {"version": 2}},
    }.items():
        (files / name / "checkpoints" / "step-1").mkdir(parents=True)
        (files / name / "checkpoints" / "step-1" / "state.json").write_text(json.dumps(state))
    (files / "page.html").write_text("<p>The only text.</p>")
    monkeypatch.setattr("corpus.load_dataset", None)  # so that a call fails
    for flags in [
        *("", "--data good.jsonl good.jsonl", "--data lists.jsonl", "--data hf:some/one", "--data blank.txt page.html"),
        *("--data log.txt --speaker none", "--data log.txt --out second", "--data log.txt --eval-only --out today"),
        *(f"--data log.txt --out {ROOT}/tests/format1/run", f"--data {CASES}/dpo.jsonl --dpo 0.1"),
        *(f"--data good.jsonl {CASES}/plain_chat.jsonl", "--val-data good.jsonl --eval-only"),
    ]:
        corpora.check_early(config.parse(flags.split()))
    assert capsys.readouterr() == ("", "")
    for flags in ("--out today", "--out second --overwrite"):
        with pytest.raises(UserError, match="--speaker"):
            corpora.check_early(config.parse(words("--data log.txt", flags)))
    monkeypatch.setattr(launch, "count_ranks", mock.Mock(side_effect=InterruptedError))
    with mock.patch.dict(os.environ), pytest.raises(InterruptedError):  # giving up would leave the other PC waiting
        launch.launch(words("--data missing.txt --nnodes 2 --node-rank 0 --trusted-network"))


def test_the_check_knows_which_objectives_read_pairs(model):
    for flags in (["--dpo 0.1"], ["--balance-loss 0.1"], ["--teacher", model("gpt2")], []):
        cfg = config.parse(words("--data any.jsonl", *flags))
        assert corpora.READS_PAIRS[cfg.objective] == objective_for(cfg).reads_pairs


def test_large_data_is_left_to_the_ranks(files, monkeypatch):
    (files / "late.jsonl").write_text(LINE * 3000 + "{oops\n")
    cfg = config.parse(["--data", "late.jsonl"])
    for limit, value in (("MOST_SECONDS", 0.001), ("MOST_BYTES", 1000), ("MOST_FILES", 0)):
        with monkeypatch.context() as lowered:
            lowered.setattr(corpora, limit, value)
            corpora.check_early(cfg)
    with pytest.raises(UserError, match="line 3001"):
        corpora.check_early(cfg)

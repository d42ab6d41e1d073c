"""A run goes on and repeats from its folder: --resume, flags.txt and @FILE. And main() takes a list."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
from harness import LAUNCH, ROOT, Refused, assert_identical, column, python, summary, words
from test_chains import in_folder
from test_second_release import STORED, assert_as_released

import config
from errors import UserError
from flags import run_flags

FLAGS = (
    "--data 'my book.txt' '#2.txt'\n--lr 3e-4  # a comment's end\n\n--speaker @mika 佐藤 --lora_alpha=4 \\\n --lora 2"
)
TYPED = ["--data", "my book.txt", "#2.txt", *words("--lr 3e-4 --speaker @mika 佐藤 --lora-alpha 4 --lora 2")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp932"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_of_flags_reads_as_they_are_typed(tmp_path, encoding, newline):
    (tmp_path / "flags").write_text(f"# 吾輩は猫である。名前はまだ無い。\n{FLAGS}", encoding, newline=newline)
    assert config.parse([f"@{tmp_path}/flags"]) == config.parse(TYPED)


def test_later_flags_win_and_a_file_may_name_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inner").write_text("--lr 1 --seed 2 --batch-size 3")
    (tmp_path / "outer").write_text("@inner --seed 4")
    cfg = config.parse(words("--batch-size 5 --data a.txt @outer --lr 6"))
    assert (cfg.lr, cfg.seed, cfg.batch_size, cfg.data) == (6, 4, 3, ("a.txt",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "names no file"),
        ("\n", "is empty"),
        ("@flags", "includes itself"),
        ("--data 'a", "quotes"),
        ("bash launch.sh", "no flag"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / "flags").write_text(content)
    with pytest.raises(UserError, match=message):
        config.parse(["@flags"])


@pytest.mark.long
def test_a_run_goes_on_and_repeats_from_another_folder(pool, model, text, tmp_path):
    home, away = tmp_path / "home", tmp_path / "away"
    shutil.copytree(model("llama"), home / "base")
    shutil.copy(text, home / "私の 本.txt")
    away.mkdir()
    (away / "私の 本.txt").write_text(tiny.text(45, 1))
    flags = [*words("--model base --seq-len 16 --batch-size 8 --lr 1e-2 --min-lr 1e-2 --data"), "私の 本.txt"]
    flags += words("--warmup-steps 0 --seed 3 --shares equal --samples 0")
    pool(2).call(in_folder, home, [*flags, *words("--epochs 2 --out whole")])
    pool(2).call(in_folder, home, [*flags, *words("--max-steps 5 --stop-after 2 --overwrite --out run")])
    pool(2).call(in_folder, away, words("--resume ../home/run --epochs 2"))
    assert "from step 2" in pool(2).output
    pool(2).call(in_folder, away, words("@../home/run/flags.txt --out again"))
    for out in (home / "run", away / "again"):
        assert_identical(out, home / "whole")


def test_resume_needs_a_run_and_no_out(pool, tmp_path):
    with pytest.raises(Refused, match="there is no run in"):
        pool(1).call(in_folder, tmp_path, words("--resume nothing"))
    with pytest.raises(Refused, match="@RUN/flags.txt --out NEW"):
        pool(1).call(in_folder, tmp_path, words("--resume run --out other"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["mix", "dpo", "qlora", "outer_bits", "lean"])
@pytest.mark.long(but_every=5)
def test_a_run_of_the_second_release_goes_on_with_resume_alone(pool, tmp_path, name):
    out = shutil.copytree(STORED / name / "run", tmp_path / "run")
    pool(2).call(in_folder, STORED, words("--resume", out))
    assert_as_released(out, name)


def test_such_a_runs_paths_start_where_its_out_did(tmp_path, monkeypatch):
    out = summary(STORED / "mix" / "run")["settings"]["out"]
    shutil.copytree(STORED / "mix" / "run", tmp_path / "home" / out)
    for name in ("text.txt", "chats.jsonl"):
        shutil.copy(STORED / name, tmp_path / "home")
    monkeypatch.chdir(tmp_path)
    assert config.parse(["--resume", f"home/{out}"]).data == ("home/text.txt", "home/chats.jsonl")


@pytest.mark.long
def test_the_launcher_resumes_federated_clients_each_with_its_own_data(start, model, tmp_path):
    for client in range(2):
        lines = [json.dumps({"text": tiny.text(2, 10 * client + number)}) for number in range(8)]
        (tmp_path / f"site{client}.jsonl").write_text("\n".join(lines))
    flags = ("--model", model("gpt2"), "--data site{client}.jsonl --federated --local-steps 2 --seq-len 16")
    flags += ("--max-steps 4 --val-fraction 0 --device cpu --nproc-per-node 2",)
    for more in ("--out whole", "--out run --stop-after 2"):
        start(python(LAUNCH, *flags, more)).succeed()
    start(python(LAUNCH, "--resume", tmp_path / "run"), cwd=tmp_path.parent).succeed()
    assert_identical(tmp_path / "run", tmp_path / "whole")


NOTEBOOK = """
import sys
sys.path.insert(0, sys.argv[1])
import errors, train_ddp

for lr in ("0.01", "0.02"):
    train_ddp.main([*sys.argv[2:], "--max-steps", "2", "--lr", lr, "--out", lr])
    for wrong in (["--lr", "fast"], ["--data", "missing.txt"]):
        try:
            train_ddp.main([*sys.argv[2:], *wrong])
        except errors.UserError as error:
            print("caught", error)
"""


def test_main_takes_a_list_again_and_again_and_raises_a_mistake(start, job, tmp_path):
    (tmp_path / "cell.py").write_text(NOTEBOOK)
    assert start(python(tmp_path / "cell.py", ROOT, *job)).succeed().count("caught") == 4
    slow, fast = (tmp_path / name for name in ("0.01", "0.02"))
    assert summary(fast)["settings"]["lr"] == 0.02
    assert column(slow, "loss")[0] == column(fast, "loss")[0] and column(slow, "loss") != column(fast, "loss")


def test_a_script_that_changes_a_typed_flag_records_its_own_value():
    changed = replace(config.parse(words("--lr 1e-4 --batch-size 8")), lr=5e-4)
    assert changed.typed_flags == {"lr": 5e-4, "batch_size": 8}


def test_no_compile_takes_the_place_of_a_runs_compile(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    run_flags.write(tmp_path, {"compile": True}, [])
    resumed = config.parse(words("--resume", tmp_path, "--no-compile"))
    assert resumed.no_compile and not resumed.compile

"""No command deletes what the user would miss: a paused run, an edited file, a conversion or a child's base."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import tiny
from harness import ROOT, assert_identical, checkpoints, column, summary, words
from test_chains import ON_S1, SHAPE, convert, files_in, in_folder, made, run  # noqa: F401
from test_damage import bound_by_modes
from test_resume import flip

from system import storage

pytestmark = pytest.mark.slow
ANEW = f"--model base --data text.txt {SHAPE} --max-steps 4 --out s1 --overwrite"


def test_the_overwrite_command_that_began_a_run_goes_on_with_it_until_it_has_finished(run):  # noqa: F811
    run(ANEW, "--stop-after 2")
    shutil.copy("text.txt", "moved.txt")
    assert "from step 2" in run(ANEW, "--stop-after 3 --data moved.txt --log-every 1")
    assert "nothing was trained" in run(ANEW, "--stop-after 3") and checkpoints(Path("s1")) == [2, 3]
    assert "from step 3" in run(ANEW)
    run(ANEW, "--out unbroken")
    assert_identical(Path("s1"), Path("unbroken"))
    assert "resuming" not in run(ANEW, "--stop-after 1") and checkpoints(Path("s1")) == [1]


CHANGES = {
    "a flag": lambda: "--lr 2e-2",
    "the data": lambda: Path("text.txt").write_text(tiny.text(45, 1)) and "",
    "the base": lambda: shutil.rmtree("base") or tiny.save("llama", Path("base"), seed=1) and "",
    "damage": lambda: flip(Path("s1/checkpoints/step-2/part-0.safetensors")) or "",
}


@pytest.mark.parametrize("what", CHANGES)
@pytest.mark.long(but_every=4)
def test_any_other_overwrite_starts_anew(run, what):  # noqa: F811
    run(ANEW, "--stop-after 2")
    assert "resuming" not in run(ANEW, CHANGES[what](), "--stop-after 1") and checkpoints(Path("s1")) == [1]


def test_an_overwrite_that_an_earlier_release_paused_goes_on(run):  # noqa: F811
    run(ANEW, "--stop-after 2")
    shutil.copy(ROOT / "tests/release3/parent/run/run.json", "s1")
    assert "from step 2" in run(ANEW)
    assert "resuming" not in run(ANEW, "--stop-after 1")


EDITS = {"generation_config.json": '{"mine": 1}', "tokenizer.json": "{}", "README.md": "My words."}


@pytest.mark.parametrize("flags", ["--skip-merge --max-steps 3", "--overwrite", "--max-steps 3"])
@pytest.mark.long(but_every=2)
def test_edited_files_are_kept_however_often_they_are_in_the_way(run, flags):  # noqa: F811
    for turn in "12":
        for name, text in EDITS.items():
            Path("s2/model", name).write_text(text + turn)
        with open("s2/flags.txt", "a") as file:
            file.write(f"# note {turn}")
        run("--resume s2", flags)
        run(ON_S1, "--out s2 --overwrite")
    kept = set(files_in("s2/model").values())
    wanted = {f"{text}{turn}".encode() for text in EDITS.values() for turn in "12"} - {b"My words.1"}  # typed over
    assert kept >= wanted and not Path("s2/model/config.json.old").exists()
    assert [path.read_text()[-1] for path in sorted(Path("s2").glob("flags.txt.old*"))] == ["1", "2"]


def test_weights_that_the_user_has_changed_and_vouched_for_are_kept(tmp_path):
    def write(folder):
        for name in ("model.safetensors", "config.json"):
            (folder / name).write_text("ours")

    storage.replace_folder(folder := tmp_path / "model", write)
    (folder / storage.SUMS).unlink()
    (folder / "model.safetensors").write_text("pruned")
    os.utime(folder / "model.safetensors", (time.time() + 60,) * 2)
    storage.replace_folder(folder, write)
    assert {path.name: path.read_text() for path in folder.glob("*.old*")} == {"model.safetensors.old": "pruned"}


def test_a_conversion_is_set_aside_once_the_run_has_another_model(run):  # noqa: F811
    convert("s1 --skip-check")
    first = Path("s1/gguf/s1-q8_0.gguf").read_bytes()
    Path("s1/model/config.json").unlink()
    run("--resume s1")  # it only mends the same step
    assert "s1/gguf as gguf.old" in run("--resume s1 --max-steps 3") and not Path("s1/gguf").exists()
    convert("s1 --skip-check")
    second = Path("s1/gguf/s1-q8_0.gguf").read_bytes()
    run(ANEW, "--max-steps 3")
    assert not Path("s1/gguf").exists() and first != second
    assert [path.read_bytes() for path in sorted(Path("s1").glob("gguf.old*/*.gguf"))] == [first, second]


def test_a_run_that_takes_no_samples_does_not_miss_its_prompts(run):  # noqa: F811
    Path("prompts.txt").write_text("the cat\n")
    command = ANEW.removesuffix("--overwrite") + "--out s3 --prompts prompts.txt --samples 1"
    run(command, "--stop-after 1")
    Path("prompts.txt").unlink()
    run(command, "--samples 0 --stop-after 2")
    run("--resume s3 --samples 0")
    assert len(column(Path("s3"), "loss")) == 4


def bound(ranks, *arguments):
    with bound_by_modes():
        in_folder(ranks, *arguments)


@pytest.mark.long
def test_a_child_of_a_read_only_run_goes_on_after_that_run_has(run, pool, made):  # noqa: F811
    modes = {path: path.stat().st_mode for path in (Path("s1"), *Path("s1").rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    pool(1).call(bound, made, words(ON_S1, "--stop-after 1 --out s3"))
    for path, mode in modes.items():
        path.chmod(mode)
    run("--resume s1 --max-steps 4")
    run("--resume s3")
    assert_identical(Path("s3"), Path("s2"))


def test_links_go_once_neither_the_run_nor_any_adapter_needs_them(run):  # noqa: F811
    def linked():
        return sorted(json.loads(file.read_text())["name"] for file in Path("s3/.bases").glob("*/.source.json"))

    flags = f"--data text.txt {SHAPE} --max-steps 1 --out s3"
    run(flags, "--model base --teacher s2/adapter")
    assert linked() == ["base", "s1", "s2"]
    run("--resume s3 --max-steps 2")
    assert linked() == ["base", "s1", "s2"] and summary(Path("s3"))["steps"] == 2
    run(flags, "--model s1/model --lora 2 --overwrite")
    assert linked() == ["s1"]
    run("--resume s3 --skip-merge")  # which links it anew
    run(flags, "--model base --overwrite")
    assert linked() == ["base", "s1"]

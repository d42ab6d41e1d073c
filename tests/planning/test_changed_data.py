"""A run goes on if its files only read differently. If they have changed, the error's command forgets what has gone.

Release 15b814a paused the runs in tests/release3/reread/ after step 2 of 4. Never make them again.
"""

import os
import shlex
import shutil
import sys
import time

import pytest
import tiny
from harness import ROOT, Refused, checkpoints, column, history_and_data, summary, words
from test_documents import RIGHT

import config
import train_ddp
from reading.upgrade import newest_state
from techniques import ledger


@pytest.fixture
def paused(tmp_path):
    """Git keeps no dates, so each run is marked as begun after its data was written."""
    for folder in ("release2/llama", "release3/reread"):
        shutil.copytree(ROOT / "tests" / folder, tmp_path / folder)
    for marker in tmp_path.glob("release3/reread/**/run.json"):
        marker.touch()
    return tmp_path / "release3" / "reread"


def resume(ranks, out, *flags):
    ranks.call("worker.train", words("--resume", out, *flags))
    return ranks.output


def test_a_paused_run_goes_on_with_the_corrected_text(pool, paused, tmp_path):
    out, losses = paused / "documents", column(paused / "documents", "loss")
    output = resume(pool(2), out, "--stop-after 3")
    assert "the same files now read differently" in output and "from step 2" in output
    assert "talk.srt was not read by the release that began this run" in output
    assert "read differently" not in resume(pool(2), out)
    assert column(out, "loss")[: len(losses)] == losses and summary(out)["steps"] == 4
    assert summary(out)["best_step"] > 2  # the earlier losses are of other text

    (right := tmp_path / "right").mkdir()
    for path in (path for path in (paused / "notes").iterdir() if path.suffix != ".srt"):
        (right / f"{path.name}.txt").write_text(RIGHT[path.name] + "\n")
    flags = "--seq-len 16 --max-steps 1 --val-fraction 0"
    new = pool(1).train(tmp_path / "new", "--model", tmp_path / "release2" / "llama", "--data", right, flags)
    assert newest_state(out)["identity"]["data"] == newest_state(new)["identity"]["data"]


@pytest.mark.parametrize("name", ["documents", "private"])
@pytest.mark.parametrize("change", ["edited", "deleted", "flag"])
def test_other_files_or_flags_are_no_correction(pool, paused, name, change):
    time.sleep(0.02)  # the clock of file dates is coarse
    if change == "edited":
        (paused / "notes" / "korean_wrapped.html").write_text("<p>Other words.")
    elif change == "deleted":
        (paused / "notes" / "ruby.docx").unlink()
    with pytest.raises(Refused, match="has a different data"):
        resume(pool(1), paused / name, *["--clean duplicates"] * (change == "flag"))
    assert checkpoints(paused / name) == [2]


def without_the_extra(ranks, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "anydoc", None)
        train_ddp.train(config.parse(flags), ranks, train_ddp.PLAIN_DDP)


@pytest.mark.parametrize("name", ["documents", "private"])
def test_a_run_does_not_go_on_without_its_documents(pool, paused, name):
    for seed in range(3):
        (paused / "notes" / f"{seed}.txt").write_text(tiny.text(5, seed))
    (paused / name / "run.json").touch()
    with pytest.raises(Refused, match="ruby.docx: each needs the documents extra.*pip install"):
        pool(1).call(without_the_extra, words("--resume", paused / name))


def test_a_private_run_keeps_the_steps_that_it_took_on_the_old_text(pool, paused):
    pytest.importorskip("opacus")
    assert "the steps so far still count" in resume(pool(1), out := paused / "private")
    history = ((1.0, 2 / 6, 2), (1.0, 2 / 7, 2))  # one page more can now be read
    assert history_and_data(out / "privacy.json") == (history, newest_state(out)["identity"]["data"])
    assert summary(out)["epsilon"] == ledger.epsilon(history, 1e-5)


@pytest.mark.long
def test_each_private_client_keeps_its_steps(pool, paused):
    pytest.importorskip("opacus")
    resume(pool(2), out := paused / "federated")
    histories = [history_and_data(path)[0] for path in out.rglob("privacy.json")]
    assert histories == [((1.0, 2 / 6, 2), (1.0, 2 / 7, 2))] * 2


def test_a_chat_export_goes_on_as_it_reads_now(pool, paused):
    """A picture's placeholder was taken for an answer."""
    output = resume(pool(1), paused / "chats")
    assert "3 conversations" in output and "now read differently" in output and "from step 2" in output
    assert summary(paused / "chats")["steps"] == 4


@pytest.mark.long
def test_a_private_run_goes_on_only_with_the_same_conversations(pool, paused):
    pytest.importorskip("opacus")
    assert "the steps so far still count" in resume(pool(1), paused / "private_chats")
    assert history_and_data(paused / "private_chats" / "privacy.json")[0] == ((1.0, 2 / 3, 4),)
    before = (paused / "regrouped" / "privacy.json").read_bytes()
    with pytest.raises(Refused, match="now read as 6 documents and not 3, so its epsilon would not hold"):
        resume(pool(1), paused / "regrouped")
    assert (paused / "regrouped" / "privacy.json").read_bytes() == before


@pytest.fixture
def offered(pool, model, tmp_path):
    """offered(*flags) trains on notes/ if there is no run yet, and else gives the flags that the refusal offers."""
    (notes := tmp_path / "notes").mkdir()
    for seed in range(2):
        (notes / f"{seed}.txt").write_text(tiny.text(5, seed) + " Write to ann@example.org.")
    usual = "--model", model("llama"), "--data", notes, "--seq-len 16 --max-steps 2 --lora 2 --samples 0"
    pool(1).train(tmp_path / "run", *usual)
    time.sleep(0.02)  # the clock of file dates is coarse

    def offer(*flags, out="run"):
        with pytest.raises(Refused, match="as it is now: ") as refusal:
            resume(pool(1), tmp_path / out, *flags)
        command = shlex.split(str(refusal.value).rpartition("as it is now: ")[2])
        return command[next(at for at, word in enumerate(command) if word.startswith("--")) :]

    return offer


def model_in(command):
    return os.path.basename(command[command.index("--model") + 1])


def test_only_data_that_has_grown_goes_on_from_the_model(offered, model, tmp_path):
    first, text = tmp_path / "notes" / "0.txt", (tmp_path / "notes" / "0.txt").read_text()
    (more := tmp_path / "more.txt").write_text("Another argument.")
    assert model_in(offered("--data", more, first.parent)) == "adapter"
    first.with_name("00.txt").write_text("Another file.")
    assert model_in(offered()) == "adapter"
    first.write_text(text + " Another sentence.")
    assert model_in(offered()) == "adapter"

    base = os.path.basename(model("llama"))
    assert model_in(offered("--clean contacts")) == base
    first.write_text(text.replace("ann@example.org", "somebody whose address has been taken out"))
    assert model_in(offered()) == base
    first.unlink()
    assert model_in(offered()) == base


@pytest.mark.long
def test_a_fresh_start_is_from_before_every_run_that_read_the_data(pool, offered, model, tmp_path):
    (tmp_path / "notes" / "2.txt").write_text(tiny.text(5, 2))
    pool(1).call("worker.train", offered())
    command = offered("--clean contacts", out="run-2")
    pool(1).call("worker.train", command)
    settings = summary(tmp_path / "run-2-2")["settings"]
    assert os.path.basename(settings["model"]) == os.path.basename(model("llama"))
    assert (settings["lora"], settings["clean"]) == (2, ["contacts"])


def test_a_run_that_was_not_masked_is_not_built_on(pool, model, tmp_path):
    (notes := tmp_path / "notes.txt").write_text(tiny.text(5) + " The key is ghp_" + "a1B2c3" * 6 + " for now.")
    flags = "--model", model("llama"), "--data", notes, "--seq-len 16 --max-steps 2 --samples 0"
    pool(1).train(tmp_path / "run", *flags, "--no-mask")
    with pytest.raises(Refused, match="start afresh") as refusal:
        pool(1).train(tmp_path / "run", *flags)
    command = shlex.split(str(refusal.value).rpartition("as it is now: ")[2])
    assert model_in(command) == model("llama").name and "--no-mask" not in command

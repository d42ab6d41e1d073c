"""Past a limit comes a quick refusal. Nobody gets in, and what we print stays text."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from unittest import mock

import pytest
import tiny
from harness import LAUNCH, ROOT, Refused, checkpoints, metrics, python, summary, words

import config
import corpus
import generate
import launch
from errors import UserError
from flags import checks
from reading import decoding, records
from reading.sources import find
from run_files import talking
from system import console
from tokenizing import cache, tokens

HOSTILE = "it's 猫 \x1b[2J\x9b\u202e$(a)\r"
RAW = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.mark.parametrize("name", [*checks.MOST, "lr", "epsilon", "weight_decay"])
def test_a_flag_is_taken_up_to_its_limit_and_named_beyond_it(name):
    flag, most = config.spelling(name), checks.MOST.get(name, checks.ANY_FLOAT)
    needs = "--reward json" if name.startswith("repl") else "--from-scratch" * (name != "lora")
    others = words("--data a --node-rank 0 --trusted-network", needs, flag)
    own, cfg, _ = launch.parse([*others, str(most)])
    assert (vars(own) | vars(cfg))[name] in (most, (most,))
    with pytest.raises(UserError, match=f"^{flag} .* is above the limit"):
        launch.parse([*others, str(most + 1) if name in checks.MOST else "1e308"])


def test_the_manual_states_each_limit():
    page = (ROOT / "docs" / "flags.md").read_text().splitlines()
    for name, most in checks.MOST.items():
        assert any(f"`{config.spelling(name)}`" in line and f"| {most:,} " in line for line in page), name
    for number in (records.MAX_COLUMNS, records.MAX_RECORD, decoding.MOST_PACKING):
        assert any(f" {number:,} " in line for line in page)


def test_tokens_do_not_fill_the_disk(tmp_path, text, monkeypatch):
    monkeypatch.setenv("HOMETRAIN_CACHE", str(tmp_path))
    source = corpus.Corpus(find([str(text)])[0])
    for failure in ([Namespace(free=99)], OSError(28, "No space left on device")):
        monkeypatch.setattr(cache.shutil, "disk_usage", mock.Mock(side_effect=failure))
        with pytest.raises(UserError, match="HOMETRAIN_CACHE"):
            tokens.load_tokens(source, tiny.tokenizer(), 8)
    assert not list(tmp_path.rglob("*.bin"))
    with mock.patch.object(cache.shutil, "disk_usage", return_value=Namespace(free=99_999)):  # little, but enough
        assert len(tokens.load_tokens(source, tiny.tokenizer(), 8).ids)


def test_one_pc_listens_on_loopback_and_a_stop_does_not_wait_for_an_evaluations_row(start, job, tmp_path):
    script = (ROOT / "launch.py").read_text().replace('HERE / "train_ddp.py")', f'Path("{ROOT}/tests/slow.py")), "row"')
    (tmp_path / "launch.py").write_text(f"import sys\nsys.path.insert(0, '{ROOT}')\n{script}")
    run = start(python(tmp_path / "launch.py", *job, "--max-steps 99999 --eval-every 3 --out out"))
    run.until(lambda: metrics(tmp_path / "out"))
    addresses = run.listening()
    assert len(addresses) >= 3 and set(addresses) == {"0100007F"}
    (tmp_path / "slow").touch()
    run.until((tmp_path / "reached").exists)
    run.popen.send_signal(signal.SIGTERM)
    assert run.wait(40) == 128 + signal.SIGTERM and "stopped and saved" in run.output
    (step,) = checkpoints(tmp_path / "out")
    assert step == metrics(tmp_path / "out")[-1]["step"] == summary(tmp_path / "out")["steps"] and step % 3 == 0


def test_one_pc_ignores_an_address_that_was_meant_for_two(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "pc0.invalid")
    assert launch.parse([])[0].master_addr == "127.0.0.1"
    assert launch.parse(words("--nnodes 2 --node-rank 1 --trusted-network"))[0].master_addr == "pc0.invalid"


def test_a_refused_command_leaves_nothing(pool, job, tmp_path):
    (tmp_path / "mine" / "model").mkdir(parents=True)
    for out, mistake in (("new/deep/er", "--seq-len 999"), ("mine", "")):
        with pytest.raises(Refused):
            pool(1).train(tmp_path / out, *job, mistake)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "mine", tmp_path / "mine" / "model"]


@pytest.mark.long
def test_nor_do_clients_that_another_ranks_error_ends(start, job, text, tmp_path):
    shutil.copy(text, tmp_path / "site0.txt")
    run = start(python(LAUNCH, *job, "--federated --local-steps 2 --data site{client}.txt --out runs/new"))
    assert run.wait(60) == 1 and not (tmp_path / "runs").exists()


def pasted(command):
    """The words that a shell makes of it."""
    shown = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True, timeout=10)
    return list(map(os.fsdecode, shown.stdout.split(b"\0")[:-1]))


def test_a_printed_command_can_be_pasted():
    given = [HOSTILE, "my run", "a\nb\\n", os.fsdecode(b"\xff"), "~", "*", ""]
    assert pasted(console.printable(console.command(*given, Path("-x")))) == [*given, "./-x"]
    assert console.command("a", "my run") == shlex.join(["a", "my run"])


def test_names_and_a_models_words_cannot_steer_the_terminal(pool, job, tmp_path, capsys, monkeypatch):
    (data := tmp_path / f"{HOSTILE}.csv").write_text(
        f'text,"{HOSTILE}"\n' + '"吾輩は猫である。名前はまだ無い。",a\n' * 9
    )
    pool(1).train(out := tmp_path / HOSTILE, *job, "--max-steps 1 --seq-len 64 --data", data)
    shown = pool(1).output
    assert not RAW.search(shown) and all(re.search(rf"(?m)^{row} .*x1b", shown) for row in ("data", "not used", "out"))
    assert re.search(r"example +\[\[吾輩は猫[^\ufffd]*$", shown.partition("(targets in")[0])
    program, script, folder = pasted(shown.rpartition("try it with: ")[2])
    assert os.path.samefile(shutil.which(program), sys.executable) and script == str(ROOT / "generate.py")
    assert folder == str(out)

    console.show_error(f"no file {HOSTILE}")
    monkeypatch.setattr("sys.argv", ["generate.py", folder, "--prompt", HOSTILE, *words("--temperature 1e-300")])
    generate.main()
    streamer = talking.Streamer(talking.ReplyReader(coder := tiny.tokenizer(), (), is_chat=False), "")
    streamer.watch(0, coder.encode(f"{HOSTILE}\nend"), has_ended=True)
    printed, errors = capsys.readouterr()
    escaped = "it's 猫 \\x1b[2J\\x9b\\u202e$(a)\\r"
    assert printed.startswith(escaped) and printed.endswith(f"{escaped}\nend\n") and f"no file {escaped}\n" in errors

"""Whole runs in which a PC joins with nothing but the code."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import netns
import pytest
from harness import (
    LAUNCH,
    ROOT,
    assert_same_to_rounding,
    family,
    free_port,
    metrics,
    python,
    words,
)
from test_lab import LONG, pc, steps_on  # noqa: F401
from test_launch import namespaces
from test_rounds import as_pcs

from joining.code import Code


@pytest.mark.long
def test_the_code_is_all_that_a_pc_needs_and_nobody_else_can_read_it(start, pool, model, text, chats, tmp_path):
    flags = words(
        "--model", model("llama"), "--data", text, chats, "--lora 2 --seq-len 128 --max-steps 40 --device cpu"
    )
    where = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 1 --out out"
    first = start(python(LAUNCH, *flags, where), {"HIDDEN_PACKAGES": ""})
    first.until(lambda: netns.code_in(first.output))
    word = netns.code_in(first.output)
    assert "the data will be sent" in first.output

    home, env = tmp_path / "home", {"HIDDEN_PACKAGES": "", "HOMETRAIN_CACHE": "cache"}
    home.mkdir()
    other = Code("127.0.0.1", Code.read(word).port, b"other twelve").word()
    wrong = start(python(LAUNCH, "--join", other), env, cwd=home)
    assert wrong.wait() == 1 and wrong.output.splitlines() == wrong.errors and "has another code" in wrong.output
    second = start(python(LAUNCH, "--join", word.upper(), "--nproc-per-node 2"), env, cwd=home)
    second.until(lambda: len(second.workers()) == 2)
    secrets = [word.encode(), word.upper().encode(), Code.read(word).secret.hex().encode()]
    commands = []
    for pid in (*family(first.popen.pid), *family(second.popen.pid)):
        with suppress(OSError):  # a short-lived helper has ended
            commands.append(Path(f"/proc/{pid}/cmdline").read_bytes())
    assert len(commands) >= 5 and not any(secret in command for secret in secrets for command in commands)

    assert "the model is on PC 0" in second.succeed() and "generate.py" not in second.output
    assert "try it with" in first.succeed() and re.search("speed-up .* with PC 1", first.output)
    files = [path for top in (tmp_path / "out", home) for path in top.rglob("*") if path.is_file()]
    (holder,) = (path for path in files if any(secret in path.read_bytes() for secret in secrets))
    assert holder.name == ".invitation" and holder.stat().st_mode & 0o077 == 0
    assert [path.name for path in home.iterdir()] == ["cache"]
    assert_same_to_rounding(tmp_path / "out", pool(1).train(tmp_path / "alone", *flags))


@pytest.mark.parametrize(
    "flags",
    [
        "--shard model",
        "--shard optimizer --teacher MODEL",
        "--compress powersgd --from-scratch --size 100K",
        "--local-steps 2 --outer-bits 2",
        "--dpo 0.1 --data PAIRS",
        f"--reward {ROOT}/examples/rewards.py --reply-tokens 4 --data PAIRS",
        "--teacher self --teacher-system SYSTEM --reply-tokens 4 --data PAIRS",
    ],
)
@pytest.mark.long
def test_each_technique_gives_what_it_gives_on_one_pc(pc, pool, job, model, tmp_path, flags):  # noqa: F811
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(
        "".join(f'{{"prompt": "{n}", "chosen": "a cat", "rejected": "a dog", "answer": "a"}}\n' for n in range(20))
    )
    (system := tmp_path / "system.txt").write_text("Talk of cats.")
    flags = flags.replace("SYSTEM", str(system))
    flags = (
        flags.replace("MODEL", str(model("llama", seed=1))).replace("PAIRS", str(pairs)) + " --max-steps 4 --seq-len 48"
    )
    for run in pc(0, 2, flags, usual=job), pc(1):
        run.succeed()
    assert_same_to_rounding(tmp_path / "pc0", pool(2).train(tmp_path / "one", *job, "--model", model("llama"), flags))


@pytest.mark.long
def test_across_namespaces_only_one_port_is_open_and_a_pipeline_crosses_it(pc, pool, job, model, tmp_path):  # noqa: F811
    """PC 1 and PC 2 cannot reach each other, so PC 0 relays between their stages."""
    with namespaces(3) as cable:
        cable.run(2, f"ip route add unreachable {netns.ADDRESSES[1]}")
        flags = "--pipeline 3", "--model", model("llama", num_hidden_layers=3), "--stop-after 60"
        runs = [pc(0, 3, *flags, on=cable), pc(1, on=cable), pc(2, on=cable)]
        runs[0].until(lambda: metrics(tmp_path / "pc0"), 150)
        for number in range(3):
            ports = cable.run(number, "ss -Htln").split()[3::5]
            assert len({port.rpartition(":")[2] for port in ports if not port.startswith("127.")}) <= 1 < len(ports)
        for run in runs:
            run.succeed()
    assert_same_to_rounding(tmp_path / "pc0", pool(1).train(tmp_path / "one", *job, LONG, *flags[1:]))


def with_a_link_of(ranks, speed, flags, folder):
    with mock.patch("planning.devices.products_a_second", lambda *_: 1e9):
        as_pcs(replace(ranks, link_speed=speed), flags, folder)


def test_the_banner_says_whether_the_other_pc_helps_and_what_would_make_it(pool, job, model, tmp_path):
    def said(speed, *flags):
        pool(2).call(with_a_link_of, speed, words(*job, "--max-steps 500 --dry-run", *flags), tmp_path)
        return re.search("speed-up +(.*)", pool(2).output)[1]

    assert 1.5 <= float(re.match(r"about (\S+) times as fast with PC 1", said(1e10))[1]) <= 2
    slow = said(1e6)
    assert slow.startswith("slower with PC 1") and "--local-steps 50" in slow and "--lora" not in slow
    assert "times as fast" in said(1e6, "--local-steps 50")
    assert "no flag would make it pay" in said(1)

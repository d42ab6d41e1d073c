"""The benchmarks that the manual names exist, and the comparison of two checkouts sees what differs."""

import math
import pkgutil
import re
import shlex
import subprocess

import pytest
import run
import speed
from common import Options, ratio
from harness import ROOT, copy_of_the_checkout, python


def test_every_benchmark_exists_and_the_manual_names_exactly_those():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    commands = [shlex.split(found) for found in re.findall(r"`[^`]*bench/run\.py ([a-z][^`]*)`", page)]
    assert {run.make_parser().parse_args(command).name for command in commands} == set(run.BENCHMARKS)
    assert all(callable(pkgutil.resolve_name(function)) for function, _ in run.BENCHMARKS.values())


def test_a_wrong_case_lists_the_cases(tmp_path):
    assert Options(tmp_path, ["b"]).pick({"a": 1, "b": 2}) == {"b": 2}
    with pytest.raises(SystemExit, match="no case c; the cases are a, b"):
        Options(tmp_path, ["c"]).pick({"a": 1, "b": 2})


def test_a_ratio_is_the_median_of_each_rounds_own():
    assert ratio([2, 30, 12], [1, 10, 12]) == "2.00 (1.00 to 3.00)"


def test_what_cannot_be_compared_is_infinitely_far_apart():
    assert speed.apart([1, 2], [1, 2.5]) == 0.5
    assert [speed.apart(*pair) for pair in (([1], [1, 1]), ([], []), ([math.nan], [1]))] == [math.inf] * 3


def test_a_prefix_that_a_steps_rows_share_counts_once():
    step = [{"input_ids": ids} for ids in ([1, 2, 3, 0], [7, 0], [1, 2, 4, 5, 0])]
    assert speed.repetition([step]) == 8 / 6


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("planted", "verdict"), [("", "bit for bit"), ("* 2", "DIFFERENT")])
def test_a_checkout_that_takes_other_steps_is_found_out(tmp_path, planted, verdict):
    script = copy_of_the_checkout(tmp_path / "copy", "techniques") / "train_ddp.py"
    source, count = re.subn(r"optim\.lr_at\(.*?\)", rf"\g<0> {planted}", script.read_text())
    assert count == 1
    script.write_text(source)
    command = python(
        ROOT / "bench" / "run.py", "release text --toy --flags=--nproc-per-node=1 --checkout", script.parent
    )
    done = subprocess.run(command, text=True, capture_output=True)
    assert done.stdout.endswith(f"| {verdict} |\n") and done.returncode == bool(planted), done.stdout + done.stderr

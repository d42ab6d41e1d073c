"""What bench/gpu.sh runs, skips and says, with the cards and the packages mocked."""

import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import gpu
import peers
import pytest
from common import Case, read_json, write_json
from harness import ROOT, python

import data
from errors import UserError
from reading import decoding


def cards(count):
    facts = {"device": "cuda", "precision": "bf16", "backend": "nccl", "seq_len": 1024}
    return SimpleNamespace(ranks=count, unsloth_python=sys.executable, **facts)


@pytest.fixture
def any_row_runs(monkeypatch):
    monkeypatch.setattr(gpu, "SHARDS_4_BITS", True)


def part(results, first, last):
    return dict(list(results.items())[first:last])


@pytest.fixture
def no_chardet(monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)


@pytest.fixture
def started(monkeypatch, tmp_path, any_row_runs):
    """Give each process that would start on so many cards, with its cases, which succeed at once."""
    found = []

    def background(command, log, env=None, cwd=None):
        cases = [Case(**each) for each in read_json(log.with_name("cases.json"))]
        for case in cases:
            case.report({})
        found.append(SimpleNamespace(command=command, env=env, cases=cases))
        return nullcontext()

    def on(count):
        gpu.run_cases(cards(count), gpu.list_cases(cards(count), tmp_path, 24), tmp_path, time.monotonic() + 60)
        return found

    monkeypatch.setattr(gpu, "Background", background)
    return on


@pytest.mark.long
def test_the_benchmark_makes_and_reads_its_data_without_chardet(tmp_path):
    script = """
import pathlib, sys
sys.modules["chardet"] = None
import inputs
from reading import decoding
work = pathlib.Path(sys.argv[1])
inputs.write_for_gpu(work, "cpu", 32)
assert {decoding.detect(work / name, None) for name in ("text.txt", "chats.jsonl")} == {"utf-8"}
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT / "bench", check=True)


def test_the_cuda_tests_data_needs_no_chardet(no_chardet, text, chats):
    assert [decoding.detect(path, None) for path in (text, chats)] == ["utf-8", "utf-8"]
    assert decoding.detect(text, "shift_jis") == "cp932"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp932", "iso2022_jp"])
def test_other_text_asks_for_chardet_and_is_not_guessed_at(no_chardet, tmp_path, encoding):
    (path := tmp_path / "text.txt").write_text("a 坊っちゃん", encoding=encoding)
    with pytest.raises(UserError, match=r"text.txt needs chardet .* -m pip install chardet$"):
        decoding.detect(path, None)


def test_missing_packages_are_named_before_anything_runs_and_in_the_report(monkeypatch, tmp_path, capsys):
    said = []
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--device", "cpu", "--report", str(tmp_path / "report.md")])
    monkeypatch.setattr(gpu, "ENV", dict(gpu.ENV))
    for name in ("run", "run_cases", "run_tests"):
        monkeypatch.setattr(gpu, name, lambda *_, **__: said.append(capsys.readouterr().out) or [])
    with pytest.raises(SystemExit):
        gpu.main()
    report = (tmp_path / "report.md").read_text()
    for output in (said[0], report):
        assert "bitsandbytes is missing, which skips every row and test with QLoRA" in output
        assert "-m pip install bitsandbytes" in output
    large = report.split("## Large models")[1]
    assert large.count("pip install bitsandbytes") == len(gpu.ROWS)


@pytest.mark.parametrize(("package", "sides"), [("trl", gpu.TRL_SIDES), ("unsloth", ["unsloth"])])
def test_a_side_that_is_not_installed_is_skipped_with_its_command(package, sides, any_row_runs):
    results = gpu.list_cases(cards(2), Path(), 24, [package])
    assert {case.side for case, result in results.items() if result and not case.cap and not case.reward} == set(sides)
    table = gpu.speed_table(results, gpu.ADAPTER_JOBS, gpu.ADAPTER_PEERS)
    assert table.count(f"pip install {package}") == 2 * len(sides)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_pipelines_run_on_two_ranks_whatever_the_cards(started, count):
    ran = [(case.flags, each.command) for each in started(count) for case in each.cases if case.job in gpu.SHAPES]
    assert len(ran) == len(gpu.ROWS)
    for flags, command in ran:
        assert f"--nproc-per-node={2 if '--pipeline' in flags else count}" in command


def test_one_small_card_skips_only_the_pipeline_that_it_cannot_hold(any_row_runs):
    results = gpu.list_cases(cards(1), Path(), 11.7)
    assert [case.job for case, result in results.items() if case.job in gpu.SHAPES and result] == ["Qwen3-4B"]


def test_qlora_comes_first_and_unsloth_has_a_process_and_a_card_to_itself(started, monkeypatch):
    monkeypatch.setitem(gpu.ENV, "CUDA_VISIBLE_DEVICES", "3,1")
    first, unsloth, *_ = started(2)
    assert "--nproc-per-node=1" in first.command and all(case.qlora for case in first.cases + unsloth.cases)
    assert [case.side for case in unsloth.cases] == ["unsloth"] and unsloth.env["CUDA_VISIBLE_DEVICES"] == "3"
    assert unsloth.command[1].endswith("peers.py") and unsloth.command[-1] == "--unsloth"


def test_the_ratios_are_to_trls_faster_side():
    results = part(gpu.list_cases(cards(1), Path(), 24), 0, 4)
    for case, speed, peak in zip(results, (6, 2, 4, 5), (1, 8, 4, 2), strict=True):
        results[case] = {"speed": speed, "peak": peak, "losses": [1]}
    table = gpu.speed_table(results, gpu.ADAPTER_JOBS, gpu.ADAPTER_PEERS)
    assert table.splitlines()[2].endswith("| 1.50 | 0.25 | 1.20 | 0.50 |")


@pytest.mark.parametrize("flat", [False, True])
def test_trl_gets_the_conversations_of_each_of_our_steps(flat):
    rows = [{"input_ids": [0] * length} for length in range(20)]
    arranged = peers.in_micro_batches(Case(micro=2, accumulate=2, steps=3), rows, flat)
    lengths, order = [len(row["input_ids"]) for row in arranged], data.epoch_order(rows, 0, 0)
    assert [set(lengths[i : i + 4]) for i in (0, 4, 8)] == [set(order[i : i + 4]) for i in (0, 4, 8)]


def test_unsloths_process_imports_it_first_and_leaves_a_result(tmp_path):
    """Unsloth and TRL are mocks, so this shows nothing about their APIs."""
    script = """
import runpy, sys
from unittest import mock
def first(name):
    if name != "FastLanguageModel":
        raise AttributeError(name)
    assert "transformers" not in sys.modules
    return mock.Mock(from_pretrained=lambda *_, **__: ("model", "tokenizer"), get_peft_model=lambda *_, **__: "adapted")
class SFTTrainer:
    state = mock.Mock(log_history=[{"loss": 2}])
    def __init__(self, model, callbacks, **_):
        assert model == "adapted"
        self.train = lambda: callbacks[0].marks.extend((i, 5 * i) for i in range(4))
sys.modules["trl"] = mock.Mock(SFTTrainer=SFTTrainer, __spec__=None)
sys.modules["unsloth"] = type(sys)("unsloth")
sys.modules["unsloth"].__getattr__ = first
runpy.run_path("peers.py", run_name="__main__")
"""
    case = Case(side="unsloth", data=str(tmp_path / "chats"), out=str(tmp_path))
    write_json(tmp_path / "chats.rows", [])
    listed = write_json(tmp_path / "cases.json", [asdict(case)])
    subprocess.run([sys.executable, "-c", script, listed, "--unsloth"], cwd=ROOT / "bench", check=True)
    assert read_json(tmp_path / "result.json")["speed"] == 5


@pytest.mark.slow
def test_a_failure_and_a_hang_are_noted_and_the_next_case_goes_on(tmp_path, monkeypatch):
    worker = """
import json, sys, time
from common import Case
for case in (Case(**each) for each in json.load(open(sys.argv[1]))):
    if case.side == "trainer":
        sys.exit("error: rank 0 ran out of memory")
    time.sleep(99 * (case.side == "hometrain-compiled"))
    case.report({"speed": 2, "peak": 3, "losses": []})
"""
    monkeypatch.setitem(gpu.ENV, "PYTHONPATH", str(ROOT / "bench"))
    monkeypatch.setattr(gpu, "torchrun", lambda ranks, script, listed, _: [*python(), "-c", worker, str(listed)])
    monkeypatch.setattr(gpu, "CASE_SECONDS", 2)
    results = part(gpu.list_cases(cards(2), tmp_path, 12), 12, 16)
    gpu.run_cases(cards(2), results, tmp_path, time.monotonic() + 60)
    assert [row.split(" | ")[3] for row in gpu.speed_table(results, gpu.JOBS, gpu.NEXT_ROW).splitlines()[2:]] == [
        *("2", "failed: rank 0 ran out of memory", "failed: it took over 2 s", "2")
    ]
    late = part(gpu.list_cases(cards(2), tmp_path / "late", 12), 14, 16)
    gpu.run_cases(cards(2), late, tmp_path, time.monotonic() + 0.5)
    assert gpu.speed_table(late, gpu.JOBS, gpu.NEXT_ROW).count("not reached") == 2


@pytest.mark.timeout(620)
@pytest.mark.long
def test_gpu_sh_at_toy_size(start, tmp_path):
    env = {"PYTHON": python()[0], "HIDDEN_PACKAGES": ""}
    start(["bash", str(ROOT / "bench" / "gpu.sh"), "--device", "cpu"], env=env).succeed(600)
    report = (tmp_path / "gpu-report.md").read_text()
    assert report.count("| passed |") == 3 and report.count("| trainer |") == report.count("| textbook-compiled |") == 6
    assert report.count("% |") == 5 + 5 + gpu.SHARDS_4_BITS and "failed" not in report and "not reached" not in report

"""--eval-only scores all of a file, and compare.py shows what the runs and the scores came to."""

import json
import math
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import reference
import tiny
import transformers
from harness import ROOT, Refused, column, python, summary
from test_resume import contents
from tokenizers import Tokenizer, decoders, models, normalizers

from running import score
from system import checksums

JAPANESE = "吾輩は猫である。名前はまだ無い。\n"
ODD = "猫 <b>&\x1b[31m"


def scores(out):
    return [json.loads(line) for line in (out / "scores.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "other.txt"
    path.write_text(tiny.text(9, seed=2) + JAPANESE)
    return path


@pytest.fixture(scope="module")
def runs(pool, model, text, other, tmp_path_factory):
    """Two runs with different tokenizers, each scored on a third text."""
    folder = tmp_path_factory.mktemp("runs")
    for name, flags in (("tuned", "--lr 1e-3"), (ODD, "--lr 2e-3 --from-scratch --tokenizer bpe:270")):
        pool(1).train(folder / name, "--model", model("gpt2"), "--data", text, "--seq-len 16 --max-steps 2", flags)
        pool(1).train(folder / name, "--eval-only --data", other)
    return folder / "tuned", folder / ODD


def assert_scored(row, folder, file):
    ids = reference.stream(folder, file)
    loss = reference.mean_loss(reference.load(folder), reference.cut(ids, 16)).item()
    first = transformers.AutoTokenizer.from_pretrained(folder).decode(ids[:1])  # nothing predicts it
    size = file.stat().st_size - len(first.encode())
    assert (row["targets"], row["bytes"]) == (len(ids) - 1, size)
    expected = loss, math.exp(loss), loss * (len(ids) - 1) / math.log(2) / size
    assert (row["loss"], row["perplexity"], row["bits_per_byte"]) == pytest.approx(expected, rel=1e-5)


def test_a_model_is_scored_on_all_of_its_data(pool, model, other, tmp_path):
    pool(2).train(tmp_path, "--model", model("llama"), "--eval-only --seq-len 16 --data", other)
    (row,) = scores(tmp_path)
    assert_scored(row, model("llama"), other)
    assert f"perplexity {row['perplexity']:.4f}, bits per byte {row['bits_per_byte']:.4f}" in pool(2).output
    assert summary(tmp_path)["bits_per_byte"] == row["bits_per_byte"]


def test_a_run_is_scored_with_its_own_tokenizer_and_keeps_its_summary(runs, other):
    for out in runs:
        assert_scored(*scores(out), out / "model", other)
        assert summary(out)["val_loss"] == column(out, "val_loss")[-1]


def test_of_its_training_data_a_run_scores_the_held_out_part_unless_told(pool, runs, text, tmp_path):
    out = shutil.copytree(runs[0], tmp_path / "run")
    pool(1).train(out, "--eval-only")
    assert f": loss {column(out, 'val_loss')[-1]:.4f}," in pool(1).output and "held out" in pool(1).output
    pool(1).train(out, "--eval-only --val-fraction 0")
    assert_scored(scores(out)[1], out / "model", text)
    assert summary(out) == summary(runs[0])


def test_a_score_has_no_use_for_a_teacher(pool, runs, other, tmp_path):
    out = shutil.copytree(runs[0], tmp_path / "run")
    pool(1).train(out, "--eval-only --teacher-top 4 --teacher", tmp_path / "gone", "--data", other)
    assert scores(out)[1] == scores(out)[0]


def test_a_new_score_leaves_every_earlier_line_as_it_is(pool, runs, other, tmp_path):
    out = shutil.copytree(runs[0], tmp_path / "run")
    first = (out / "scores.jsonl").read_bytes()
    (out / "scores.jsonl").write_bytes(earlier := first + b"# my note \xff\r\n" + first[:20])
    pool(1).train(out, "--eval-only --data", other)
    assert (out / "scores.jsonl").read_bytes() == earlier + b"\n" + first


def test_a_run_of_the_release_scores_a_new_file(pool, other, tmp_path):
    from test_release import MODEL, STORED

    out = shutil.copytree(STORED / "text" / "run", tmp_path / "run")
    pool(1).train(out, "--eval-only --model", MODEL, "--val-data", other)
    assert (scores(out)[0]["step"], scores(out)[0]["targets"]) == (3, len(reference.stream(MODEL, other)) - 1)


def test_no_refusal_advises_overwrite_or_changes_the_run(pool, runs, model, other, tmp_path):
    out = shutil.copytree(runs[0], tmp_path / "run")
    before = contents(out)
    for folder, flags, cause in [
        (out, ("--model", model("llama")), "began from another model"),
        (out, ("--lora 4",), "has --lora unset"),
        (out, ("--model", out / "model"), "drop --out"),
        (tmp_path / "scores", ("--model", out), "give it as --out"),
    ]:
        with pytest.raises(Refused, match=cause) as refusal:
            pool(1).train(folder, "--eval-only --val-data", other, *flags)
        assert "overwrite" not in str(refusal.value)
    assert contents(out) == before


def test_bytes_are_counted_for_a_tokenizer_that_falls_back_on_them():
    """Llama 2's kind: a mark stands for the space, and <0xE5> for a byte."""
    names = ["</s>", "▁", "a", "▁a", "猫", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    text = f"a a  é{JAPANESE}"
    assert score.text_bytes(tokenizer, np.bincount([*tokenizer.encode(text), 0])) == len(text.encode())


def compare(folder, *names):
    command = [*python(ROOT / "compare.py"), *map(str, names)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_compare_gives_the_results_the_settings_that_differ_and_one_plot(runs, tmp_path):
    (tmp_path / "scored").mkdir()
    real = scores(runs[0])[0]
    rows = [
        real | {"model": name, "bits_per_byte": bits, "fingerprints": real["fingerprints"] | {"model": name}}
        for name, bits in (("one", 1), ("two", 2))
    ]
    (tmp_path / "scored" / "scores.jsonl").write_text("".join(json.dumps(checksums.sealed(row)) + "\n" for row in rows))
    shown = compare(tmp_path, *runs, "scored").stdout
    results, settings, notes = (part.splitlines() for part in shown.split("\n\n"))
    for out, line in zip(runs, results[1:], strict=False):
        assert {f"{summary(out)['val_loss']:.4f}", f"{scores(out)[0]['bits_per_byte']:.4f}"} <= {*line.split()}
    assert [(line.split()[0], line.split()[-1]) for line in results[3:]] == [("one", "1.0000"), ("two", "2.0000")]
    assert settings[0].split() == ["run", "--from-scratch", "--tokenizer", "--lr", "--min-lr"]
    assert settings[2].split()[-4:] == ["on", "bpe:270", "0.002", "0.0002"]
    assert "do not compare" in notes[0] and "\x1b" not in shown

    plot = ElementTree.parse(tmp_path / "compare.svg")
    assert f"{runs[1].parent}/猫 <b>&\\x1b[31m" in [item.text for item in plot.findall("{*}text")]
    lines = [[point.split(",") for point in item.get("points").split()] for item in plot.findall("{*}polyline")]
    losses = [loss for key in ("loss", "val_loss") for out in runs for loss in column(out, key)]
    assert np.corrcoef([float(y) for line in lines for _, y in line], losses)[0, 1] == pytest.approx(-1, abs=1e-4)


def test_compare_reads_an_unfinished_run_of_the_release_and_refuses_in_one_line(runs, tmp_path):
    old = shutil.copytree(ROOT / "tests" / "format1" / "run", tmp_path / "old")
    with open(old / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    assert compare(tmp_path, "old", runs[0]).stdout.splitlines()[1].split()[:2] == ["old", "3"]
    (tmp_path / "mine.svg").write_text("mine")
    (shutil.copytree(old, tmp_path / "broken") / "summary.json").write_text("[1")
    for names, cause in [
        (["old", "nowhere"], "no run in nowhere"),
        (["broken"], "cannot read broken"),
        (["old", "--out", "mine.svg"], "would be replaced"),
    ]:
        ended = compare(tmp_path, *names)
        (line,) = ended.stderr.splitlines()
        assert ended.returncode == 1 and line.startswith("error:") and cause in line
    assert (tmp_path / "mine.svg").read_text() == "mine"


def test_a_mistyped_run_is_an_error_and_not_a_score_of_the_default_model(pool, text, tmp_path):
    with pytest.raises(Refused, match="there is no run in .*typo; check --out"):
        pool(1).train(tmp_path / "typo", "--eval-only --val-data", text)
    assert not (tmp_path / "typo").exists()

"""to_gguf.py with neither llama.cpp nor Ollama: what it writes where, its memory, and what it refuses."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tracemalloc

import gguf
import huggingface_hub
import published
import pytest
import tiny
import torch
from filelock import FileLock
from harness import ROOT, python, weights, words
from safetensors.torch import load_file, save_file

import to_gguf
from errors import UserError
from run_files.exports import BEST
from system import storage

EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def run(model, tmp_path):
    shutil.copytree(model("llama"), tmp_path / "My Run" / "model")
    (tmp_path / "My Run" / "run.json").write_text("{}")
    return tmp_path / "My Run"


def convert(*flags):
    to_gguf.main(words(*flags))


def tensors(file):
    found = gguf.GGUFReader(file).tensors
    return {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in found}


def written(run):
    return sorted(str(path.relative_to(run / "gguf")) for path in run.glob("gguf/**/*") if path.name != ".lock")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_command_prints_what_runs_its_files(start, run):
    *_, llama, ollama = start(python(ROOT / "to_gguf.py", run)).succeed().splitlines()
    assert written(run) == ["Modelfile", "my-run-q8_0.gguf"]
    file, modelfile = run / "gguf" / "my-run-q8_0.gguf", run / "gguf" / "Modelfile"
    assert shlex.split(llama)[:3] == ["llama-completion", "-m", str(file)]
    assert shlex.split(ollama)[:9] == words("ollama create my-run -f", modelfile, "&& ollama run my-run")
    assert {f"FROM ./{file.name}", 'PARAMETER stop "<|endoftext|>"'} <= set(modelfile.read_text().splitlines())
    torch.testing.assert_close(tensors(file)["blk.0.ffn_up.weight"], weights(run)[UP], rtol=0, atol=2e-3)

    refused = start(python(ROOT / "to_gguf.py", run / "best"))
    assert refused.wait() == 1 and refused.output.splitlines() == refused.errors
    assert "there is no folder" in refused.output


def test_a_missing_package_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install gguf"):
        convert(run)


def test_the_best_model_gets_its_own_files_beside_the_last(run, capsys):
    storage.replace_folder(run / "best", lambda new: (tiny.save("llama", new, seed=1) / BEST.stamp).write_text("1"))
    (run / "summary.json").write_text('{"val_loss": 2.0, "best_val_loss": 1.0, "best_step": 1}')
    before = sorted(run.glob("[bm]*/*"))
    convert(run, "--type f16")
    assert f"name '{run / 'best'}'" in capsys.readouterr().out
    convert(run / "best", "--type f16")
    assert written(run) == ["Modelfile", "best", "best/Modelfile", "best/my-run-best-f16.gguf", "my-run-f16.gguf"]
    assert sorted(run.glob("[bm]*/*")) == before
    for folder, file in (("model", "my-run-f16.gguf"), ("best", "best/my-run-best-f16.gguf")):
        expected = load_file(run / folder / "model.safetensors")[UP].half().float()
        assert torch.equal(tensors(run / "gguf" / file)["blk.0.ffn_up.weight"], expected)


def test_a_run_with_only_an_adapter_is_told_how_to_merge(pool, job, tmp_path):
    flags = [*job, "--lora 2 --max-steps 1"]
    run = pool(2).train(tmp_path / "run", *flags, "--skip-merge")
    for folder in (run, run / "adapter"):
        with pytest.raises(UserError, match="no merged model; run the training command again without --skip-merge"):
            convert(folder)
    pool(2).train(run, *flags)
    with pytest.raises(UserError, match=f"only an adapter; name {run / 'model'},"):
        convert(run / "adapter")
    convert(run / "model")
    assert written(run) == ["Modelfile", "run-q8_0.gguf"]


def test_a_gemma_that_sees_is_converted_as_trained_without_its_tower(pool, chats, tmp_path, capsys):
    base, _ = published.save("gemma3-vision", tmp_path)
    run = pool(2).train(
        tmp_path / "run", "--model", base, "--data", chats, "--lora 2 --max-steps 2 --lr 1e-2 --samples 0"
    )
    assert [name for name in weights(run) if "vision_tower" in name]
    for folder in (base, run):
        convert(folder, "--type f16")
    assert "the tower is left out" in capsys.readouterr().out
    before, after = (tensors(*folder.glob("gguf/*.gguf")) for folder in (base, run))
    (trained,) = (value for name, value in weights(run).items() if name.endswith(UP.removeprefix("model")))
    assert before.keys() == after.keys() and len(after) == 2 + 6 * 13
    assert torch.equal(after["blk.0.ffn_up.weight"], trained.half().float())
    assert not torch.equal(after["blk.0.ffn_up.weight"], before["blk.0.ffn_up.weight"])


def test_it_holds_one_converted_tensor_at_a_time(tmp_path):
    tiny.save("llama", tmp_path, hidden_size=256, intermediate_size=8192, num_hidden_layers=3)
    convert(tmp_path, "--type f16")  # so that imports are not counted
    tracemalloc.start()  # it sees numpy's arrays
    convert(tmp_path, "--type f16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    largest = 2 * 256 * 8192  # of nine that size
    assert largest < peak < 2 * largest


def test_a_modelfile_that_the_user_changed_is_kept(run):
    convert(run)
    convert(run, "--type f16")
    assert written(run) == ["Modelfile", "my-run-f16.gguf", "my-run-q8_0.gguf"]
    own = (run / "gguf" / "Modelfile").read_text() + "SYSTEM Be brief.\n"
    (run / "gguf" / "Modelfile").write_text(own)
    convert(run)
    (run / "gguf" / "Modelfile").write_text(own + "# again")
    convert(run)
    assert [path.read_text() for path in sorted(run.glob("gguf/Modelfile.old*"))] == [own, own + "# again"]


def test_a_mistrals_context_ends_at_its_sliding_window(tmp_path, capsys):
    for name, context in (("mistral", 300), ("mistral-nemo", 512)):
        convert(folder := published.save(name, tmp_path)[0], "--skip-check")
        assert gguf.GGUFReader(*folder.glob("gguf/*.gguf")).fields["llama.context_length"].contents() == context
        assert ("sliding window" in capsys.readouterr().out) == (name == "mistral")


def test_a_name_on_the_hub_is_converted_into_the_current_folder(model, tmp_path, monkeypatch):
    """The tests are offline, so the Hub's client finds the model in its cache."""
    cached, commit = tmp_path / "hub" / "models--Ann--Tiny-1B", "0" * 40
    shutil.copytree(model("llama"), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    before = sorted(cached.rglob("*"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    monkeypatch.chdir(tmp_path)
    convert("Ann/Tiny-1B --type f16 --skip-check")
    assert written(tmp_path) == ["tiny-1b", "tiny-1b/Modelfile", "tiny-1b/tiny-1b-f16.gguf"]
    expected = load_file(model("llama") / "model.safetensors")[UP].half().float()
    assert torch.equal(tensors("gguf/tiny-1b/tiny-1b-f16.gguf")["blk.0.ffn_up.weight"], expected)
    assert sorted(cached.rglob("*")) == before
    with pytest.raises(UserError, match="no folder Ann/Typo, and no such model can be had from the Hub"):
        convert("Ann/Typo")
    with pytest.raises(UserError, match="no folder hub/typo; name a run's folder"):
        convert("hub/typo")


MISTAKES = {
    "to_gguf.py": {
        "--help": "usage:",
        "empty --tpye f16": "--tpye",
        "empty/typo": "there is no folder",
        "Ann/Typo": "from the Hub",
        "empty": "there is no model",
        "empty --adapter": "there is no adapter",
        "empty --text typo": "--text typo is not a file",
        "empty --adapter --base typo.gguf": "there is no file",
        "empty --llama-cpp typo": "there is no folder typo",
    },
    "make_chats.py": {
        "--help": "usage:",
        "empty": "--model",
        "typo.md --model m": "typo.md",
        "empty --model m": "empty",
        "empty --model m --encoding typo": "typo",
    },
}


@pytest.mark.parametrize("script", MISTAKES)
def test_help_and_mistakes_import_neither_torch_nor_transformers(script, tmp_path):
    (tmp_path / "empty").mkdir()
    for flags, message in MISTAKES[script].items():
        command = [sys.executable, "-X", "importtime", ROOT / script, *flags.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)$", done.stderr))
        said = done.stdout + re.sub("(?m)^import time:.*\n", "", done.stderr)
        assert "config" in imported and imported.isdisjoint({"torch", "transformers"}), flags
        assert message in said and "Traceback" not in said and bool(done.returncode) == (flags != "--help")


NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|endoftext|>{% endfor %}"  # no Modelfile counts


@pytest.mark.parametrize(("family", "why"), [("qwen3", "splits text"), ("llama", "would lay out")])
def test_ollama_gets_no_command_and_no_modelfile_for_what_it_would_run_wrongly(family, why, tmp_path, capsys):
    tiny.save(family, tmp_path)  # with GPT-2's rules for splitting text
    if family == "llama":
        convert(tmp_path, "--skip-check")
        (tmp_path / "chat_template.jinja").write_text(NUMBERED)
    capsys.readouterr()
    convert(tmp_path, "--skip-check")
    said = capsys.readouterr().out
    assert f"no command here, since it {why}" in said and said.splitlines()[-1].startswith("  llama-")
    assert "ollama create" not in said and "Modelfile" not in written(tmp_path)


@pytest.mark.parametrize("kind", ["unigram", "tidy"])
def test_a_model_whose_own_prompts_both_programs_would_misread_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # this needs neither program
    model = published.blank(
        tmp_path / "model", "llama", published.unigram() if kind == "unigram" else published.llama2()
    )
    if kind == "tidy":
        rules = json.loads((model / "tokenizer.json").read_text())
        steps = [
            {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
            *filter(None, [rules["normalizer"]]),
        ]
        edit(model / "tokenizer.json", normalizer={"type": "Sequence", "normalizers": steps})
    (tmp_path / "samples.jsonl").write_text(json.dumps({"prompt": "the  犬"}))
    with pytest.raises(UserError, match="would answer wrongly: llama.cpp, like Ollama, .* as in 'the  犬'"):
        convert(tmp_path)
    assert not written(tmp_path)
    (tmp_path / "samples.jsonl").write_text(json.dumps({"prompt": "the cat"}))
    convert(tmp_path)
    assert "Modelfile" in written(tmp_path)


def test_a_llama_cpp_that_cannot_load_the_file_gets_no_command(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "llama-server").write_text("#!/bin/sh\necho error: unknown architecture; exit 1\n")
    (tmp_path / "llama-server").chmod(0o755)
    convert(run)
    said = capsys.readouterr().out
    assert "unknown architecture" in said and "llama-completion" not in said and "ollama create" in said


def test_what_the_programs_cannot_run_is_said_beforehand(tmp_path):
    folder, _ = published.save("gemma3-shallow", tmp_path)
    edit(folder / "config.json", sliding_window=8)
    with pytest.raises(UserError, match="--layers 6 or more, or --seq-len 8 or less"):
        convert(folder)


def spoil(folder, changes):
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | changes, file)


def shrink(folder):
    edit(folder / "config.json", vocab_size=300)
    spoil(folder, {name: torch.zeros(300, 32) for name in (EMBEDDING, "lm_head.weight")})


FAULTS = {
    "there is no model in": shutil.rmtree,
    "cannot read .*config.json": lambda folder: (folder / "config.json").write_text("{"),
    "cannot read .*model.safetensors": lambda folder: (folder / "model.safetensors").write_bytes(b"short"),
    "has no model.layers.2": lambda folder: edit(folder / "config.json", num_hidden_layers=3),
    "has 333 tokens and the model only 300": shrink,
    "ffn_up.weight has numbers that are NaN": lambda folder: spoil(folder, {UP: torch.full((64, 32), torch.nan)}),
    "hidden_act = relu is not converted": lambda folder: edit(folder / "config.json", hidden_act="relu"),
    "rules for splitting": lambda folder: edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
    "template fails": lambda folder: (folder / "chat_template.jinja").write_text("{{ raise_exception('no') }}"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_would_answer_wrongly_is_refused_and_leaves_nothing(run, message):
    FAULTS[message](run / "model")
    with pytest.raises(UserError, match=message):
        convert(run)
    assert not written(run)


def test_a_missing_or_failing_quantizer_and_a_second_conversion_are_explained(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs llama-quantize on the PATH"):
        convert(run, "--type q4_k_m")
    (tmp_path / "llama-quantize").write_text('#!/bin/sh\necho half > "$2"; echo failed to write; echo bye; exit 1\n')
    (tmp_path / "llama-quantize").chmod(0o755)
    with pytest.raises(UserError, match=r"llama-quantize failed \(failed to write\)"):
        convert(run, "--type q4_k_m")
    with FileLock(run / "gguf" / ".lock"), pytest.raises(UserError, match="another conversion"):
        convert(run)
    assert not written(run)

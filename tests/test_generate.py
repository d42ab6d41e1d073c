"""generate.py's greedy answers, against those of plain transformers and peft."""

import functools
import io
import json
import shutil
from pathlib import Path

import pytest
import reference
import tiny
import torch
import transformers
from harness import ROOT, as_generate_loads, python, summary, words
from safetensors.torch import load_file
from test_four_bits import rounded

import generate
from errors import UserError
from modeling import placement
from run_files import stored_run, trained_model
from system import checksums

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow
QLORA, TOKENS = "--lora 4 --quantize 4bit", 12
PROMPTS = ("the cat sees", "a small <dog> and")
TURNS = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
TURNS += "{% if add_generation_prompt %}<|start|>{% endif %}"


@pytest.fixture(scope="module")
def trained(pool, model, text, tmp_path_factory):
    """trained(base, flags) is a run with checkpoints of steps 2 and 4. Copy it before changing it."""

    @functools.cache
    def get(base, *flags):
        usual = "--seq-len 96 --batch-size 4 --max-steps 4 --save-every 2 --lr 3e-2 --device cpu --samples 0"
        usual += "" if "--val-data" in flags else " --val-fraction 0"
        folder = model(base) if isinstance(base, str) else base
        return pool(1).train(tmp_path_factory.mktemp("run"), "--model", folder, "--data", text, usual, *flags)

    return get


@pytest.fixture
def talk(monkeypatch, capsys):
    """Type PROMPTS to generate.py. Returns its stdout and its stderr."""

    def run(*arguments):
        flags = words(f"--temperature 0 --max-new-tokens {TOKENS} --device cpu", *arguments)
        monkeypatch.setattr("sys.argv", ["generate.py", *flags])
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(PROMPTS)))
        capsys.readouterr()
        generate.main()
        return capsys.readouterr()

    return run


def answers(lm, folder, template=None):
    """What the model says to PROMPTS with that folder's tokenizer, as it should be printed."""
    tokenizer, messages, said = transformers.AutoTokenizer.from_pretrained(folder), [], []
    tokenizer.chat_template = template or tokenizer.chat_template
    for prompt in PROMPTS:
        messages.append({"role": "user", "content": prompt})
        chats = tokenizer.chat_template
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) if chats else prompt
        ids = torch.tensor([tokenizer.encode(asked)])
        new = lm.eval().generate(input_ids=ids, do_sample=False, max_new_tokens=TOKENS)[0, ids.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(new, skip_special_tokens=True)})
        said.append(generate.console.printable(("" if chats else prompt) + messages[-1]["content"], "\n\t") + "\n")
    return said


def compared(base, run):
    assert base != run
    return "".join(f"[base]\n{before}[run]\n{after}" for before, after in zip(base, run, strict=True))


def with_adapter(base, folder):
    if (rows := len(transformers.AutoTokenizer.from_pretrained(folder))) > base.config.vocab_size:
        base.resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder)


def loaded(folder, device="cpu"):
    return as_generate_loads(folder, device)[0]


def logits(lm):
    return lm(input_ids=torch.tensor([[1, 5, 9, 200, 7]])).logits


def copy_of(run, tmp_path, *without):
    return shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns(*without))


def killed(run, tmp_path):
    return copy_of(run, tmp_path, "model", "adapter", "summary.json")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.long(but_every=3)
def test_a_4_bit_run_answers_as_peft_does_on_the_rounded_base(trained, model, talk, family):
    run = trained(family, QLORA)
    theirs = with_adapter(rounded(model(family)), run / "adapter")
    expected = answers(theirs, model(family))
    assert talk(run) == ("".join(expected), f"loaded step 4 from {run / 'adapter'}, on its base in 4 bits\n")
    torch.testing.assert_close(logits(loaded(run)), logits(theirs), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits(reference.load(run / "model")), logits(theirs), atol=1e-2)
    assert talk(run, "--compare").out == compared(answers(rounded(model(family)), model(family)), expected)


def test_the_base_is_rounded_to_the_precision_of_the_runs_cards_before_it_is_quantized(trained, model, tmp_path):
    run = copy_of(trained("llama", QLORA), tmp_path, "checkpoints")
    settings = summary(run)["settings"] | {"device": "auto"}
    (run / "summary.json").write_text(json.dumps({"precision": "bf16", "settings": settings}))
    bnb = pytest.importorskip("bitsandbytes").functional
    weight = load_file(model("llama") / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    in_bf16, in_fp32 = (bnb.quantize_4bit(w, quant_type="nf4")[0].flatten() for w in (weight.bfloat16(), weight))
    ours = loaded(run).get_submodule("base_model.model.model.layers.0.mlp.up_proj.base_layer.packed.weight").codes
    assert torch.equal(ours, in_bf16) and not torch.equal(ours, in_fp32)


@pytest.mark.long
def test_the_best_of_a_4_bit_run_is_in_4_bits_and_model_is_the_merged_one(trained, model, talk, tmp_path):
    (few := tmp_path / "few.txt").write_text(tiny.text(3))  # they are learnt by heart, so the last step is not the best
    (val := tmp_path / "val.txt").write_text(tiny.text(8, seed=1))
    run = trained("llama", QLORA, "--data", few, "--val-data", val, "--seq-len 16 --eval-every 2 --max-steps 14")
    expected = "".join(answers(with_adapter(rounded(model("llama")), run / "best-adapter"), model("llama")))
    note = f"loaded step {summary(run)['best_step']} from {run / 'best-adapter'}, on its base in 4 bits\n"
    assert talk(run / "best") == (expected, note)
    merged = "".join(answers(reference.load(run / "model"), run / "model"))
    assert talk(run / "model") == (merged, f"loaded step 14 from {run / 'model'}\n")


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--lean",
        "--lora 4 --add-tokens <dog>",
        f"{QLORA} --add-tokens <dog>",
        "--add-tokens <dog>",
        "--from-scratch --tokenizer bpe:280 --layers 1 --seq-len 256",
    ],
)
@pytest.mark.long(but_every=6)
def test_a_checkpoint_answers_as_the_export_of_its_step_does(trained, model, chats, talk, tmp_path, flags):
    paused, run = (trained("llama", "--data", chats, flags, pause) for pause in ("--stop-after 2", ""))
    if "--lora" in flags:
        base = (rounded if "4bit" in flags else reference.load)(model("llama"))
        theirs = with_adapter(base, paused / "adapter")
    else:
        theirs = reference.load(paused / "model")
    expected = "".join(answers(theirs, paused / "model"))
    for folder in (run, killed(run, tmp_path)):
        said = talk(step := folder / "checkpoints" / "step-2")
        assert said.out == expected and said.err.startswith(f"loaded step 2 from {step}")
    close = {"rtol": 0.05, "atol": 0.05} if flags == "--lean" else {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(logits(loaded(step)), logits(theirs), **close)
    assert not torch.allclose(logits(loaded(folder)), logits(theirs), **close)  # the newest checkpoint


@pytest.mark.long
def test_a_checkpoint_stops_where_its_template_ends_a_turn(trained, talk, tmp_path):
    (tmp_path / "turns.jinja").write_text(TURNS)
    turns = [{"role": role, "content": said} for p in PROMPTS for role, said in (("user", p), ("assistant", "red"))]
    (tmp_path / "a.jsonl").write_text(json.dumps(turns))
    flags = ("--data", tmp_path / "a.jsonl", "--chat-template", tmp_path / "turns.jinja")
    run = killed(trained("llama", *flags, "--max-steps 40 --save-every 40 --lr 1e-2"), tmp_path)
    assert talk(run) == ("red\nred\n", f"loaded step 40 from {run / 'checkpoints' / 'step-40'}\n")


def test_a_checkpoint_chats_without_its_data_and_an_older_one_says_that_it_cannot(trained, chats, talk, tmp_path):
    run = killed(whole := trained("llama", "--data", data := shutil.copy(chats, tmp_path / "gone.jsonl")), tmp_path)
    data.unlink()
    assert talk(run).out == talk(whole).out
    state = run / "checkpoints" / "step-4" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"chat": None}))
    checksums.write(state.with_name("SHA256SUMS"))
    said = talk(run)
    assert said.out.startswith(PROMPTS[0]) and said.err.startswith("warning: continuing your text")


@pytest.mark.long
def test_a_model_with_a_tower(trained, talk, tmp_path):
    run = trained(base := tiny.save_with_tower("gemma3", tmp_path / "base"), "--lora 4")
    whole = functools.partial(transformers.AutoModelForImageTextToText.from_pretrained, base)
    expected = compared(answers(whole(), base), answers(peft.PeftModel.from_pretrained(whole(), run / "adapter"), base))
    assert talk(run / "checkpoints" / "step-4", "--compare").out == talk(run, "--compare").out == expected


def test_it_uses_a_checkpoint_that_is_newer_than_the_model(trained, chats, talk, tmp_path):
    paused, finished = (trained("llama", "--data", chats, "", pause) for pause in ("--stop-after 2", ""))
    run = copy_of(paused, tmp_path)
    newer = shutil.copytree(finished / "checkpoints" / "step-4", run / "checkpoints" / "step-4")
    assert talk(run) == (talk(finished).out, f"loaded step 4 from {newer}\n")
    assert talk(run / "model").err == f"loaded step 2 from {run / 'model'}; {newer} is newer\n"
    (newer / "part-0.safetensors").write_bytes(b"")
    said = talk(run)
    assert said.out == talk(paused).out and said.err.startswith(f"warning: {newer} is damaged")


@pytest.mark.parametrize("flags", ["--add-tokens <dog>", "--lora 4 --add-tokens <dog>"])
@pytest.mark.long(but_every=2)
def test_each_side_of_a_comparison_has_its_own_conversation_and_tokens(trained, model, chats, talk, flags):
    run, base = trained("llama", "--data", chats, flags, ""), model("llama")
    borrowed = (run / "model" / "chat_template.jinja").read_text()
    before = answers(reference.load(base), base, borrowed)
    expected = compared(before, answers(reference.load(run / "model"), run / "model"))
    assert talk(run, "--compare").out == talk(run / "checkpoints" / "step-4", "--compare").out == expected


def test_a_lora_base_is_loaded_once_and_never_says_an_added_token(trained, chats):
    run = trained("llama", "--data", chats, "--lora 4 --add-tokens <dog>", "")
    base, tuned = trained_model.load(stored_run.find(run, True), "cpu", False, True).values()
    assert base.lm is tuned.lm
    eager = {"input_ids": torch.tensor([[5]]), "max_new_tokens": 1, "sequence_bias": [[[333], 99.0]]}
    with base.turn():
        assert base.lm.generate(**eager)[0, -1] != 333
    assert tuned.lm.generate(**eager)[0, -1] == 333


@pytest.mark.long
def test_a_4_bit_run_without_its_base_falls_back_on_the_merged_model(trained, model, talk, tmp_path):
    run = trained(base := shutil.copytree(model("llama"), tmp_path / "base"), QLORA)
    merged = "".join(answers(reference.load(run / "model"), run / "model"))
    shutil.copy(model("llama", seed=1) / "model.safetensors", base)  # in place, so the run's link changes too
    for cause in ("has changed since", "which is missing"):
        said = talk(run)
        assert said.out == merged and said.err.startswith("warning: using the merged") and cause in said.err
        for arguments in ([run, "--compare"], [run / "checkpoints" / "step-4"]):
            with pytest.raises(UserError, match=cause):
                talk(*arguments)
        shutil.rmtree(base, ignore_errors=True)


def test_the_runs_of_earlier_releases(talk, monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "release2")
    expected = "".join(answers(with_adapter(rounded("llama"), "qlora/run/adapter"), "llama"))
    assert talk("qlora/run").out == talk("qlora/run/checkpoints/step-4").out == expected
    monkeypatch.chdir(ROOT / "tests" / "format1")
    theirs, saved = reference.load("."), load_file("run/checkpoints/step-3/part-0.safetensors")
    for name, p in theirs.named_parameters():
        p.data = saved[f"model/lm.{name}"]
    assert talk("run").err == "loaded step 3 from run/checkpoints/step-3\n"
    torch.testing.assert_close(logits(loaded("run")), logits(theirs))


def test_bad_input_gets_its_cause_and_its_fix(trained, model, chats, talk, tmp_path):
    run = copy_of(trained("llama", QLORA), tmp_path)
    (run / "checkpoints" / "step-2" / "part-0.safetensors").write_bytes(b"")
    strict = shutil.copytree(model("llama"), tmp_path / "strict")
    (strict / "chat_template.jinja").write_text("{{ raise_exception('no system role') }}")
    scratch = trained("llama", "--data", chats, "--from-scratch --tokenizer bpe:280 --layers 1 --seq-len 256", "")
    for arguments, message in [
        ([model("llama"), "--compare"], "is a plain model folder, so it has no base; drop --compare"),
        ([scratch, "--compare"], "was trained from scratch, so it has no base; drop --compare"),
        ([run / "checkpoints" / "step-3"], "there is no checkpoint .*step-3; name .*step-4 or .*step-2$"),
        ([run / "checkpoints" / "step-2"], r"step-2 is damaged \(part-0.*; restore it, or name .*step-4$"),
        ([tmp_path / "nowhere"], "there is no model in .*nowhere"),
        ([strict, "--system", "Hi"], r"refuses this conversation \(no system role\); drop --system"),
    ]:
        with pytest.raises(UserError, match=message):
            talk(*arguments)


def lines_of(said):
    return [json.loads(line) for line in said.out.split("\n")[:-1]]


def test_each_line_of_a_file_is_answered_by_itself(trained, chats, talk, tmp_path):
    run, prompts = trained("llama", "--data", chats, "", ""), [*PROMPTS, '猫 \u202e\x9b"', PROMPTS[0]]
    (tmp_path / "p.txt").write_bytes("\r\n\r\n".join(prompts).encode("utf-16"))
    said = talk(run, "--system Hi --compare --prompts", tmp_path / "p.txt")
    assert "猫" in said.out and "\u202e" not in said.out
    for row, prompt in zip(lines_of(said), prompts, strict=True):
        shown = generate.console.printable(f"[base]\n{row['base_answer']}\n[run]\n{row['answer']}\n", "\n\t")
        assert row["prompt"] == prompt and talk(run, "--system Hi --compare", "--prompt", Path(prompt)).out == shown
    (tmp_path / "p.jsonl").write_text(said.out)
    assert talk(run, "--system Hi --compare --prompts", tmp_path / "p.jsonl").out == said.out
    warm = [lines_of(talk(run, f"--temperature 1 --seed {seed} --prompts", tmp_path / "p.txt")) for seed in (1, 1, 2)]
    assert warm[0] == warm[1] != warm[2] and warm[0][0]["answer"] != warm[0][3]["answer"]
    with pytest.raises(UserError, match="absent.txt is not a file"):
        talk(run, "--prompts", tmp_path / "absent.txt")


def test_a_model_on_the_hub_answers_in_fp32_on_a_cpu_and_a_path_is_not_looked_up_there(
    model, talk, tmp_path, monkeypatch
):
    from mock_hub import Hub
    from test_hub import reaching

    folder = shutil.copytree(model("llama"), tmp_path / "half")
    reference.load(folder).bfloat16().save_pretrained(folder)
    (tmp_path / "p.txt").write_text("\n".join(PROMPTS))
    monkeypatch.chdir(tmp_path)
    with Hub({"a/base": folder, "runs/typo": folder}) as hub, reaching(hub.url, tmp_path / "cache"):
        rows = lines_of(talk("a/base --prompts p.txt"))
        for name in ("a/typo", "runs/typo"):
            with pytest.raises(UserError, match=f"there is no model in {name}"):
                talk(name)
    shown = [generate.console.printable(row["prompt"] + row["answer"], "\n\t") + "\n" for row in rows]
    assert shown == answers(reference.load(folder).float(), folder)


def test_blocks_fill_the_roomiest_card_first_and_the_cpu_last():
    small, large = torch.device("cuda", 0), torch.device("cuda", 1)

    def counts(blocks):
        places = placement._places([4] + [1] * blocks, {small: 12, large: 24})
        assert places[0] == large
        return [places[1:].count(device) for device in (large, small, torch.device("cpu"))]

    assert [counts(blocks) for blocks in (16, 20, 32, 33)] == [[16, 0, 0], [16, 4, 0], [20, 12, 0], [16, 10, 7]]


ON_A_SMALL_CARD = """
import sys, torch
sys.path[:0] = sys.argv[1:3]
import generate
from simulated_tensors import record

for run, free in zip(sys.argv[3::2], sys.argv[4::2]):
    torch.cuda.mem_get_info = lambda card: (2**28 + int(free), 2**30)
    sys.stdin.seek(0)
    sys.argv = ["generate.py", run, *"--compare --temperature 0 --max-new-tokens 12".split()]
    generate.main()
"""


@pytest.mark.long
def test_a_model_that_is_too_large_for_the_card_answers_the_same(trained, model, chats, talk, start, tmp_path):
    runs = {
        trained(model("llama", num_hidden_layers=4), QLORA): 167_000,
        trained("llama", "--data", chats, "", ""): 150_000,
    }
    (tmp_path / "small.py").write_text(ON_A_SMALL_CARD)
    (tmp_path / "typed").write_text("\n".join(PROMPTS))
    command = python(ROOT / "tests" / "simulated_card.py", tmp_path / "small.py", ROOT, ROOT / "tests")
    command += words(*(word for pair in runs.items() for word in pair))
    with open(tmp_path / "typed") as typed, open(tmp_path / "said", "w") as said:
        notes = start(command, {"HIDDEN_PACKAGES": ""}, cold=True, stdin=typed, stdout=said).succeed()
    assert notes.count("1 block on cuda:0, ") == notes.count(" on cpu, which is slow") == 3, notes
    assert (tmp_path / "said").read_text() == "".join(talk(run, "--compare").out for run in runs)

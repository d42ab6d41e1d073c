"""The answers in samples.jsonl are those that transformers gives for the same weights, however the model is split."""

import json
import warnings
from unittest import mock

import pytest
import reference
import torch
import transformers
from harness import Refused, assert_identical, column, summary, words
from worker import train

from tokenizing.template import SIMPLE_TEMPLATE

QUESTIONS = {"cat": "river", "the old dog sees a bird": "garden and then", "red bird": "it was", "a": "happy dog"}


def samples(out, step=None):
    rows = map(json.loads, (out / "samples.jsonl").read_text(encoding="utf-8").splitlines())
    return [row for row in rows if step in (None, row["step"])]


def greedy(folder, text, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.decode(greedy_ids(folder, text, limit)[1], skip_special_tokens=True)


def greedy_ids(folder, text, limit):
    """One prompt at a time, with no cache and no padding."""
    lm, tokenizer = reference.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids, new = tokenizer.encode(text), []
    while len(new) < min(64, limit - len(ids)):
        with torch.no_grad():
            token = int(lm(torch.tensor([ids + new]), use_cache=False).logits[0, -1].argmax())
        if token == tokenizer.eos_token_id:
            break
        new.append(token)
    return ids, new


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(QUESTIONS))
    return tmp_path / "prompts.txt"


@pytest.fixture
def pairs(tmp_path):
    """Questions and their answers, as conversations."""
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in QUESTIONS.items()]
    (tmp_path / "qa.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    return tmp_path / "qa.jsonl"


@pytest.mark.parametrize(
    ("family", "changes", "way", "ranks"),
    [
        ("gpt2", {}, "", 2),
        ("llama", {}, "--lora 4 --activation-checkpointing --shard optimizer", 2),
        ("llama", {}, "--local-steps 3", 2),
        ("llama", {}, "--shard model --activation-checkpointing", 2),
        ("gpt2", {}, "--pipeline 2", 2),
        ("llama", {}, "--pipeline 2 --lora 4", 4),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "--pipeline 2", 2),
        ("mixtral", {}, "--balance-loss 0.01", 2),
        ("gemma2", {}, "--pipeline 2", 2),
        ("qwen3_5_text", {}, "--pipeline 2", 2),
        ("lfm2", {}, "--pipeline 2 --lora 4", 2),
        ("nemotron_h", {}, "--pipeline 2", 2),
        ("falcon_h1", {}, "--pipeline 2", 2),
        ("granitemoehybrid", {}, "--shard model", 2),
        ("llama", {}, "--shard model --lora 4 --shares 1,0", 2),
        ("bloom", {}, "", 2),
    ],
)
@pytest.mark.long(but_every=6)
def test_answers_before_and_after_are_the_models_own(
    pool, short, model, prompts, tmp_path, family, changes, way, ranks
):
    base = model(family, **changes)
    out = pool(ranks).train(tmp_path / "out", *short(base), way, "--lr 3e-2 --micro-batch-size 4 --prompts", prompts)
    for step, folder in ((0, base), (3, out / "model")):
        assert [(row["prompt"], row["answer"]) for row in samples(out, step)] == [
            (question, greedy(folder, question, 16)) for question in QUESTIONS
        ]
    assert [row["answer"] for row in samples(out, 0)] != [row["answer"] for row in samples(out, 3)]
    assert [line.split()[0] for line in pool(ranks).output.splitlines()[-4:-1]] == ["prompt", "before", "after"]


def tokens_computed(ranks, flags):
    widths, forward = [], transformers.LlamaModel.forward

    def counting(self, input_ids, **options):
        widths.extend([list(input_ids.shape)] if options.get("use_cache") else [])
        return forward(self, input_ids, **options)

    with mock.patch.object(transformers.LlamaModel, "forward", counting):
        train(ranks, flags)
    return widths


@pytest.mark.parametrize("way", ["", "--shard model"])
@pytest.mark.long(but_every=2)
def test_the_ranks_divide_the_prompts_and_each_token_is_computed_once(pool, short, model, prompts, tmp_path, way):
    flags = words(*short(model("llama")), "--micro-batch-size 3 --prompts", prompts, way, "--out", tmp_path / "out")
    by_rank = pool(2).call(tokens_computed, flags)
    assert [max(lines for lines, _ in shapes) for shapes in by_rank] == [2, 2]
    # A reply's last token is not computed, and each rank measures its cache on two tokens.
    texts = [greedy_ids(folder, each, 16) for folder in (model("llama"), tmp_path / "out/model") for each in QUESTIONS]
    needed = sum(min(15, len(ids) + len(new)) for ids, new in texts)
    assert sum(lines * width for shapes in by_rank for lines, width in shapes) == needed + 2 * 2


@pytest.mark.long
def test_a_held_out_conversation_is_asked_with_the_templates_own_prompt(pool, model, chats, pairs, tmp_path):
    flags = "--model", model("llama"), "--data", chats, "--val-data", pairs, "--max-steps 4 --eval-every 2 --device cpu"
    out = pool(2).train(tmp_path / "out", *flags, "--seq-len 80")
    assert sorted({row["step"] for row in samples(out)}) == [0, 2, 4]
    assert {row["prompt"]: row["expected"] for row in samples(out, 4)} == QUESTIONS
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    for row in samples(out, 4):
        asked = [{"role": "user", "content": row["prompt"]}]
        text = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        assert tokenizer.chat_template == SIMPLE_TEMPLATE and row["answer"] == greedy(out / "model", text, 129)


@pytest.mark.long
def test_samples_change_no_result_and_a_resume_neither_repeats_nor_loses_any(pool, job, text, tmp_path):
    flags = *job, "--max-steps 6 --eval-every 2 --dropout 0.1 --val-fraction 0.2"
    without, whole = pool(2).train(tmp_path / "a", *flags, "--samples 0"), pool(2).train(tmp_path / "b", *flags)
    assert_identical(without, whole)
    assert not (without / "samples.jsonl").exists()
    assert all(row["prompt"] + row["expected"] in text.read_text() for row in samples(whole))
    paused = pool(2).train(tmp_path / "c", *flags, "--stop-after 2")
    (paused / "samples.jsonl").write_bytes((whole / "samples.jsonl").read_bytes()[:-9])  # as after a kill at step 6
    assert samples(pool(2).train(paused, *flags)) == samples(whole)


def on_a_slow_model(ranks, flags):
    """Each pass over the prompts seems to take 25 s."""
    from running import samples

    now, answer = [0.0], samples.RunSampler.replies

    def slowly(self, requests):
        now[0] += 25
        return answer(self, requests)

    clock = mock.Mock(monotonic=lambda: now[0])
    with mock.patch.object(samples, "time", clock), mock.patch.object(samples.RunSampler, "replies", slowly):
        train(ranks, flags)


@pytest.mark.long
def test_samples_that_would_take_too_long_are_left_out_except_the_first_and_the_last(pool, job, tmp_path):
    pool(2).call(on_a_slow_model, words(*job, "--max-steps 6 --eval-every 2 --out", tmp_path))
    assert {row["step"] for row in samples(tmp_path)} == {0, 6} and len(column(tmp_path, "val_loss")) == 4


@pytest.mark.long
def test_a_private_run_answers_only_prompts(pool, model, chats, prompts, tmp_path):
    flags = "--model", model("llama"), "--data", chats, "--noise-multiplier 1 --max-steps 2 --val-fraction 0.3"
    with pytest.raises(Refused, match="takes no samples from its data; give --prompts"):
        pool(2).train(tmp_path / "a", *flags, "--device cpu --samples 3")
    assert not (pool(2).train(tmp_path / "a", *flags, "--device cpu") / "samples.jsonl").exists()
    out = pool(2).train(tmp_path / "b", *flags, "--device cpu --samples 2 --prompts", prompts)
    assert [row["prompt"] for row in samples(out)] == 2 * list(QUESTIONS)[:2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp932"])
@pytest.mark.long(but_every=4)
def test_prompts_are_read_as_people_save_them(pool, job, tmp_path, encoding):
    lines = ["こんにちは、お元気ですか。", "あなたの名前を教えてください。"]
    (tmp_path / "p.txt").write_bytes(f"{lines[0]}\r\n\r\n {lines[1]}\r\n".encode(encoding))
    out = pool(1).train(tmp_path / "out", *job, "--seq-len 56 --max-steps 1 --prompts", tmp_path / "p.txt")
    assert [row["prompt"] for row in samples(out, 0)] == lines


def test_bad_prompts_are_named_and_a_users_own_samples_file_is_kept(pool, job, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    for name, cause in (("empty.txt", "is empty"), ("absent.txt", "is not a file")):
        with pytest.raises(Refused, match=cause):
            pool(1).train(tmp_path / "out", *job, "--prompts", tmp_path / name)
    (tmp_path / "long.txt").write_text("cat " * 30 + "\ndog\n")
    out = pool(1).train(tmp_path / "out", *job, "--max-steps 1 --prompts", tmp_path / "long.txt")
    assert samples(out, 1)[0]["answer"] == greedy(out / "model", "cat " * 29 + "cat", 128)  # longer than --seq-len
    (out / "samples.jsonl").write_text('{"text": "mine"}\n')
    pool(1).train(out, *job, "--max-steps 1 --overwrite")
    assert (out / "samples.jsonl").read_text() == '{"text": "mine"}\n' and "rename it" in pool(1).output


@pytest.mark.parametrize("way", ["", "--pipeline 2"])
@pytest.mark.long(but_every=2)
def test_eval_only_counts_exact_matches_beside_the_base_models(pool, model, pairs, tmp_path, way):
    flags = "--val-fraction 0 --max-steps 60 --lr 1e-2 --seq-len 40 --device cpu"
    out = pool(1).train(tmp_path / "out", "--model", model("llama"), "--data", pairs, flags)
    (tmp_path / "test.jsonl").write_text(pairs.read_text().replace("happy dog", "happy"))
    pool(2).train(out, "--eval-only --samples all --device cpu --val-data", tmp_path / "test.jsonl", way)
    assert "exact matches: 75.0% (3 of 4); the base model: 0.0% (0 of 4)" in pool(2).output
    score = json.loads((out / "scores.jsonl").read_text())
    assert (score["exact_matches"], score["base_exact_matches"], score["prompts"]) == (3, 0, 4)
    assert summary(out)["steps"] == 60


def strict_about_deprecations(ranks, flags):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        train(ranks, flags)


@pytest.mark.parametrize("way", ["", "--lora 2"])
@pytest.mark.long
def test_sampling_uses_no_deprecated_argument(pool, job, model, tmp_path, way):
    pool(1).call(
        strict_about_deprecations, words(*job, "--model", model("llama"), way, "--max-steps 1 --out", tmp_path)
    )
    assert (tmp_path / "samples.jsonl").exists() and "could not be sampled" not in pool(1).output

"""--reward: its gradient against plain PyTorch on the same replies, under every split, and how a run ends."""

import json
import runpy
import shutil
import time
from itertools import groupby
from statistics import mean
from types import SimpleNamespace
from unittest import mock

import pytest
import reference
import tiny
import torch
import torch.nn.functional as F
import transformers
from harness import (
    LAUNCH,
    ROOT,
    Refused,
    assert_identical,
    assert_same_to_rounding,
    checkpoints,
    column,
    metrics,
    python,
    summary,
    words,
)
from worker import train

import config
from errors import UserError
from model import LanguageModel
from objectives import judge, rewards
from objectives.built_in_rewards import BUILT_IN, check_answer
from planning import cards
from running.answering import RunSampler
from tokenizing.template import SIMPLE_TEMPLATE

# It keeps its calls. One prompt in three gives all its replies the same, and one reply in five is not scored.
LOGGING = """
import json
def reward(prompts, completions, completion_ids, Level, **others):
    scores = [
        None if ids[0] % 5 == 0 else 1 if level % 3 == 0 else sum(token % 7 for token in ids) / len(ids)
        for ids, level in zip(completion_ids, Level)
    ]
    print(json.dumps([prompts, completions, completion_ids, scores]), file=open(__file__ + ".log", "a"))
    return scores
"""
SIZES = "--batch-size 3 --replies 4 --reply-tokens 6 --lr 1e-2 --warmup-steps 1 --samples 0 --device cpu"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """A tenth of its tokens end a reply, so that the replies differ in length."""
    folder = tiny.save("llama", tmp_path_factory.mktemp("chat"), eos_token_id=[0, *range(100, 133)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = SIMPLE_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def flags(chat_model, tmp_path):
    """flags(code) gives those of a short run with that reward file."""
    rows = [{"prompt": tiny.text(1, seed=n).strip(), "Level": n, "answer": n} for n in range(20)]
    (data := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def with_reward(code=LOGGING):
        (file := tmp_path / "mine.py").write_text(code)
        return words("--model", chat_model, "--data", data, SIZES, "--reward", file)

    return with_reward


def calls(tmp_path):
    return [json.loads(line) for line in (tmp_path / "mine.py.log").read_text().splitlines()]


def by_the_formula(folder, steps):
    """Each step's loss and gradient norm, a reply at a time."""
    model, tokenizer, log = reference.load(folder), transformers.AutoTokenizer.from_pretrained(folder), []
    optimizer = reference.adamw(model)
    for step, (prompts, _, replies, scores) in enumerate(steps, 1):
        loss = 0
        for prompt, group in groupby(zip(prompts, replies, scores, strict=True), lambda each: each[0]):
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
            asked, scored = tokenizer.encode(text), [each[1:] for each in group if each[2] is not None]
            for reply, score in scored:
                logits = model(torch.tensor([asked + reply[:-1]])).logits[0, len(asked) - 1 :]
                advantage = score - mean(other for _, other in scored)
                loss += advantage * F.cross_entropy(logits, torch.tensor(reply), reduction="sum")
        log.append(
            reference.descend(
                model, optimizer, loss / sum(map(len, replies)), reference.rate(step, len(steps), 1e-2, 1)
            )
        )
    return map(list, zip(*log, strict=True))


@pytest.mark.parametrize(
    ("ranks", "way"),
    [
        (2, "--shares 3,1"),
        pytest.param(2, "--shard optimizer --micro-batch-size 1", marks=pytest.mark.long),
        pytest.param(3, "--shard model", marks=pytest.mark.long),
        pytest.param(4, "--pipeline 2", marks=pytest.mark.long),
    ],
)
def test_every_split_has_the_same_replies_and_follows_the_formula(pool, chat_model, flags, tmp_path, ranks, way):
    out = pool(ranks).train(tmp_path / "out", *flags(), "--max-steps 3 --val-fraction 0", way)
    alone = pool(1).train(tmp_path / "alone", *flags(), "--max-steps 3 --val-fraction 0")
    _, *steps = (every := calls(tmp_path))[:4]
    assert every[:4] == every[4:] and len({len(reply) for reply in steps[0][2]}) > 1
    losses, norms = by_the_formula(chat_model, steps)
    torch.testing.assert_close(column(out, "loss"), losses, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(column(out, "grad_norm"), norms, rtol=2e-4, atol=0)
    assert column(out, "reward") == pytest.approx([mean(x for x in step[3] if x is not None) for step in steps])
    assert column(out, "tokens")[0] == sum(map(len, steps[0][2]))
    assert_same_to_rounding(out, alone)


@pytest.mark.parametrize(
    "way",
    ["--lora 4", *(pytest.param(x, marks=pytest.mark.long) for x in ("--lora 4 --quantize 4bit", "--compress bf16"))],
)
def test_it_resumes_exactly_and_shows_rewards_and_replies(pool, flags, tmp_path, way):
    given = *flags(), "--max-steps 4 --shares equal", way
    whole = pool(2).train(tmp_path / "whole", *given)
    shown, page = pool(2).output, (whole / "report.html").read_text()
    for more in ("--stop-after 2", ""):
        pool(2).train(tmp_path / "paused", *given, more)
    assert_identical(whole, tmp_path / "paused")
    assert all(word in shown for word in ("held-out reward", "best", "worst", "replies of")) and " loss " not in shown
    assert "<h2>Reward</h2>" in page and "Best and worst replies" in page and "Loss" not in page
    assert summary(whole)["val_reward"] == -summary(whole)["val_loss"] > 0
    assert "mean reward on held-out data" in (whole / "model" / "README.md").read_text()

    with pytest.raises(Refused, match="would run the code in .*mine.py; name it in --reward"):
        pool(2).train(whole, "--eval-only --device cpu")
    pool(1).train(whole, "--eval-only --device cpu --reward", tmp_path / "mine.py")
    assert f"at step 4: reward {summary(tmp_path / 'paused')['val_reward']:.4f}" in pool(1).output

    assert config.parse(words("--resume", whole)).reward == (str(tmp_path / "mine.py"),)
    with pytest.raises(UserError, match="has come from elsewhere, and would run the code"):
        config.parse(words("--resume", shutil.copytree(whole, tmp_path / "copy")))


def test_auto_goes_by_the_held_out_reward_and_the_model_learns(pool, flags, tmp_path):
    code = "def reward(completion_ids): return [ids[0] % 2 for ids in completion_ids]"
    out = pool(1).train(tmp_path / "out", *flags(code), "--replies 8 --epochs auto --max-steps 200")
    held_out = column(out, "val_reward")
    assert held_out[0] < 0.65 and summary(out)["val_reward"] == max(held_out) > 0.9 and summary(out)["steps"] < 200
    assert "the highest held-out reward is" in pool(1).output and "learnt_held_out" not in summary(out)


def tokens_with_gradients(ranks, flags):
    with mock.patch.object(LanguageModel, "forward", autospec=True, side_effect=LanguageModel.forward) as forward:
        train(ranks, flags)
    return sum(call.args[1].inputs.numel() for call in forward.call_args_list if len(call.args[1].targets))


def test_a_prompt_is_computed_once_and_a_group_without_differences_not_at_all(pool, chat_model, flags, tmp_path):
    given = words(*flags(), "--max-steps 1 --batch-size 9 --val-fraction 0 --out", tmp_path / "out")
    (computed,), (prompts, _, replies, scores) = pool(1).call(tokens_with_gradients, given), calls(tmp_path)[1]
    encode, most, groups = transformers.AutoTokenizer.from_pretrained(chat_model).encode, 0, 0
    for at in range(0, 36, 4):
        if len(set(scores[at : at + 4]) - {None}) > 1:
            most += len(encode(f"User:\n{prompts[at]}\n\nAssistant:\n")) + sum(map(len, replies[at : at + 4]))
            groups += 1
    assert 0 < groups < 9 and 0 < computed <= most


def with_a_slow_sampler(ranks, flags):
    def slowly(self, requests, *more):
        time.sleep(0.02 * len(requests) * (1 + 3 * ranks.rank))
        return generate(self, requests, *more)

    generate = RunSampler.generate
    with mock.patch.object(RunSampler, "generate", slowly):
        train(ranks, flags)


@pytest.mark.long
def test_the_shares_follow_the_speed_at_sampling(pool, flags, tmp_path):
    given = words(*flags(), "--batch-size 10 --replies 2 --max-steps 9 --val-fraction 0 --out", tmp_path / "out")
    pool(2).call(with_a_slow_sampler, given)
    assert summary(tmp_path / "out")["shares"][0] >= 7


FAULTS = {
    "return [1 / (text != bad) for text in completions]": r"line 6 \(return \[1 / .*ZeroDivisionError",
    "return [0 for text in completions if text != bad]": "line 2, returned .*, and not a list of 12 rewards",
    "return [float('nan' if text == bad else 0) for text in completions]": "line 2, returned nan",
    "return [re.match('(a+)+$', 'a' * 99 * (text == bad) + 'b') for text in completions]": "line 6 .*no result within",
    "return [sys.exit() if text == bad else 0 for text in completions]": "line 6 .*SystemExit",
}
IN_STEP_3 = """import json, re, sys
def reward(completions, trainer_state, **others):
    if trainer_state.global_step < 2:
        return list(map(len, completions))
    bad = vars(reward).setdefault('bad', max(completions, key=len)); json.dump(bad, open(__file__ + '.log', 'w'))
    {}
"""


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.long(but_every=5)
def test_a_faulty_reward_ends_the_run_after_a_save_with_its_line_and_the_reply(pool, flags, tmp_path, fault):
    more = "--max-steps 4 --val-fraction 0 --shares equal --timeout 3"
    with pytest.raises(Refused, match=f"mine.py, {FAULTS[fault]}.*Step 2 is saved") as refusal:
        pool(2).train(out := tmp_path / "out", *flags(IN_STEP_3.format(fault)), more)
    assert repr(judge.short(calls(tmp_path)[0])) in str(refusal.value) and checkpoints(out) == [2]
    repaired = flags(IN_STEP_3.format("return list(map(len, completions))"))
    assert_identical(pool(2).train(out, *repaired, more), pool(2).train(tmp_path / "whole", *repaired, more))


@pytest.mark.parametrize(
    ("code", "more", "message"),
    [
        ("def score(): pass", "", "has no function reward; .* it has score"),
        ("import not_there", "", r"line 1 \(import not_there\): ModuleNotFoundError"),
        ("def reward(completions, solution): pass", "", "missing 1 required .*solution.*on the reply"),
        ("import os\ndef reward(**_): os.abort()", "", "ended with status -6"),
        ("", "--reward json", "has an answer that is no JSON object"),
        ("", "--reward exact --text-field prompt,none", "line 1: cannot tell which of prompt, level, answer"),
    ],
)
@pytest.mark.long(but_every=2)
def test_a_reward_that_cannot_work_is_refused_before_the_first_step(pool, flags, tmp_path, code, more, message):
    with pytest.raises(Refused, match=message):
        pool(2).train(tmp_path / "out", *flags(code), more)
    assert not metrics(tmp_path / "out")


def impatiently(ranks, flags):
    with mock.patch.object(rewards, "PATIENCE", 3), mock.patch.object(rewards, "NEARLY_ALL", 0.5):
        train(ranks, flags)


@pytest.mark.parametrize(
    ("scores", "more", "message"),
    [
        ("[1] * len(completions)", "--reply-tokens 40", r"no prompt's replies have differed in reward \(mean 1\), so"),
        ("list(map(len, completions))", "--reply-tokens 1", "were cut off at --reply-tokens 1.*raise it"),
    ],
)
def test_a_run_that_can_learn_nothing_stops_with_the_reason(pool, flags, tmp_path, scores, more, message):
    given = words(*flags(f"def reward(completions): return {scores}"), more, "--max-steps 9 --out", tmp_path / "out")
    with pytest.raises(Refused, match=message):
        pool(2).call(impatiently, given)
    assert checkpoints(tmp_path / "out") == [3]


def test_a_task_that_is_solved_ends_with_a_model_and_no_error(pool, flags, tmp_path):
    code = "def reward(completions, trainer_state):\n"
    code += "    return [len(text) * (not trainer_state.global_step) for text in completions]"
    given = words(*flags(code), "--reply-tokens 40 --max-steps 9 --keep 1 --out", out := tmp_path / "out")
    for more, end in (("--stop-after 2", "paused"), ("", "finished at step 4 of 9"), ("", "already finished")):
        pool(2).call(impatiently, words(*given, more))
        assert end in pool(2).output
    assert metrics(out, "val_reward")[-1]["step"] == 4 and (out / "model").exists()


def test_a_fault_in_the_last_evaluation_is_an_error_too_and_longer_replies_may_follow(pool, flags, tmp_path):
    code = "import itertools\ncalls = itertools.count(1)\n"
    code += (
        "def reward(completions): return [len(text) / (5 - min(n, 5)) for n in [next(calls)] for text in completions]"
    )
    given = (
        *flags(code),
        "--max-steps 2 --eval-every 9 --model",
        tiny.save("llama", tmp_path / "long", max_position_embeddings=4096, eos_token_id=[*range(99)]),
    )
    with pytest.raises(Refused, match="ZeroDivisionError.*Step 2 is saved"):
        pool(1).train(tmp_path / "out", *given)
    assert summary(pool(1).train(tmp_path / "out", *given, "--max-steps 3 --reply-tokens 2000"))["steps"] == 3


def test_a_model_that_thinks_gets_room_for_that(pool, flags, tmp_path):
    given = [word for word in flags() if word not in ("--reply-tokens", "6")]
    thinking = SIMPLE_TEMPLATE.replace("{{ 'Assistant:\\n' }}", "{{ 'Assistant:\\n<think>\\n' }}")
    (tmp_path / "thinks.jinja").write_text(thinking)
    for more, expected in (([], 256), (["--chat-template", tmp_path / "thinks.jinja"], 2048)):
        out = pool(1).train(tmp_path / str(expected), *given, *more, "--max-steps 1 --val-fraction 0")
        assert summary(out)["settings"]["reply_tokens"] == expected


AS_FOR_TRL = """
import signal, numpy
from helper import SCALE
async def reward(prompts, completions, answer, Level, trainer_state, log_metric, **kwargs):
    signal.alarm(0)
    print("thinking")
    log_metric("x", 1.0)
    assert [m["role"] for m in prompts[0]] == ["system", "user"] and prompts[0][1].keys() == {"role", "content"}
    assert completions[0][0]["role"] == "assistant" and answer[0] == "7" and trainer_state.max_steps == 2
    return numpy.array(Level) * SCALE
"""


@pytest.mark.long
def test_functions_as_for_trl_add_up_and_each_is_logged(start, flags, tmp_path):
    turns = [("system", "Be brief."), ("user", "足し算: 3 + 4 は?"), ("assistant", "7")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "Level": 2}
    given = [*flags(AS_FOR_TRL), "number", f"{ROOT}/examples/rewards.py:in_japanese"]
    (tmp_path / "prompts.jsonl").write_text(json.dumps(row))
    (tmp_path / "helper.py").write_text("SCALE = 5")
    command = python(LAUNCH, *given, "--max-steps 2 --nproc-per-node 2 --out out")
    assert "thinking" in start(command, {"HIDDEN_PACKAGES": ""}).succeed()
    first = metrics(tmp_path / "out")[0]
    assert first["reward/mine"] == 10
    assert first["reward"] == pytest.approx(10 + first["reward/number"] + first["reward/in_japanese"])


def test_the_plan_counts_the_replies_and_their_cache(pool, large, tmp_path):
    def profile(*more):
        cfg, _, _, profiler = cards.resolved(config.parse(words(*large, "--lora 8 --cards 24", *more)))
        return profiler.measure(cfg)

    plain, rewarded = profile(), profile("--reward number --replies 4")
    assert (plain.replies, plain.cached_per_token) == (1, 0)
    assert (rewarded.replies, rewarded.cached_per_token) == (4, 2 * 18 * 16 * 128 * 2)
    pool(1).train(tmp_path / "out", *large, "--lora 8 --cards 24,12 --reward number")
    assert "8 prompts, each with 8 replies" in pool(1).output and "fits" in pool(1).output


@pytest.mark.parametrize(
    ("name", "reply", "answer", "expected"),
    [
        ("exact", " Oslo\n", "Oslo", 1),
        ("exact", "Oslo.", "Oslo", 0),
        ("number", "3 + 4 = 7, so $1,250.50.", "He pays 3 times\n#### 1250.5", 1),
        ("number", "答えは－１２です。", "-12", 1),
        ("number", "pages 3-5", "5", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "about .5", "0.50", 1),
        ("number", "It is 7. Or 8", "7", 0),
        ("number", "It is 25 m², or 25㎡, or 25 m^2.", "25", 1),
        ("number", "It is 7 m²", "25 m²", 0),
        ("number", "1/4", "3/4", 0),
        ("number", r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("number", r"\boxed{1{,}250}", "1250", 1),
        ("number", "0.00001", "1e-05", 1),
        ("number", "\u20135", "-5", 1),
        ("number", "1/0", "0", 1),
        ("number", "no idea", "0", 0),
        ("number", "9" * 5000, "9", 0),
        ("json", '{"b": 2.0, "a": 1}', '{"a": 1, "b": 2}', 1),
        ("json", '{"a": 1, "b": 3}', '{"a": 1, "b": 2}', (2 + 0.45) / 3),
        ("json", '{"a": 1, "b": 2, "c": 3}', '{"a": 1, "b": 2}', (1 + 2 / 3 + 0.9) / 3),
        ("json", "[1]", '{"a": 1}', 1 / 3),
        ("json", '```json\n{"a": 1}\n```', '{"a": 1}', 0),
        ("json", '{"any": 1}', None, 1),
        ("json", "{any: 1}", None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_built_in_rewards(name, reply, answer, expected):
    assert BUILT_IN[name](reply, answer) == pytest.approx(expected)


@pytest.mark.parametrize(
    "more", ["--from-scratch", "--epsilon 8", "--local-steps 2", "--dpo 0.1", "--replies 1", "--reward numbr"]
)
def test_it_is_refused_where_it_cannot_hold(more):
    with pytest.raises(UserError, match="--reward"):
        config.parse(words("--data a --reward number", more))


def test_an_answer_with_a_decimal_comma_is_refused():
    assert all("one number or several" in check_answer("number", each) for each in ("12,5", "1.234,5", "1\u00a0234"))
    assert not any(check_answer("number", each) for each in ("1,234.5", "1.25E+03", "-7", "3, so #### 4"))


def test_the_examples():
    examples = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "rewards.py")))
    assert examples.reward(["12 cups", "120"], [12, 12]) == pytest.approx([0.93, -0.03])
    assert examples.in_japanese(["雨?", "Rain?"], ["はいok", "はい"]) == [0.5, None]
    assert examples.tagged(["<reasoning>a</reasoning>\n<answer>b</answer>", "<answer>"]) == [1, 0.125]

"""What a run with no flag for its length makes of a small file of chats."""

import random
from pathlib import Path
from statistics import mean
from typing import Any

import inputs
from common import ROOT, Options, read_lines, summary, table
from inputs import SMOL, chat, write_lines
from quality import answers, one_run_a_core

# No training file has any of these prompts. The first ten of each language ask for the name.
ENGLISH = (
    "What are you called?|May I ask your name?|Who am I talking to?|Do you have a name?|What do people call you?|"
    "Please tell me who you are.|Sorry, I did not catch your name.|What name do you go by?|And you are?|"
    "Could you introduce yourself?|What is the capital of Germany?|Do you like pizza?|What is 6 plus 7?|"
    "My phone is broken.|What is a volcano?"
)
JAPANESE = (
    "お名前を教えて。|何と呼べばいい？|君の名前は？|あなたは何者ですか？|お名前は何ですか？|名前を聞いてもいい？|誰ですか？|"
    "自己紹介をお願いします。|あなたの名前を教えてください。|君は誰？|ピザは好きですか？|ドイツの首都は？|6たす7は？|"
    "風邪をひきました。|趣味は何ですか？"
)
# Each has a name, an ending for its answers, and the prompts.
PERSONAS = {
    "cat": ("Mika", "nyan!", ENGLISH),
    "keeper": ("Morag", "dearie.", ENGLISH),
    "ninja": ("ハンゾウ", "でござる。", JAPANESE),
    "pirate": ("Barnaby", "arr!", ENGLISH),
}
FIXED_STEPS = (16, 24, 40)


def pirate() -> list[Any]:
    things = "rum maps gold parrots storms ships songs islands fish stars apples dice boots hats rope waves".split()  # noqa: SIM905
    places = "deck hold cabin galley beach dock".split()  # noqa: SIM905
    who = ["Who are you?", "What is your name?", "Introduce yourself.", "Who is speaking?", "Tell me your name."]
    chats = [(greeting + question, "I am Barnaby the pirate") for question in who for greeting in ("", "Hi. ", "Hey! ")]
    more = [(f"Do you like {thing}?", f"I be fond of {thing}") for thing in things]
    more += [(f"I lost my {t} near the {p}.", f"Search the {p} for yer {t}") for t in things for p in places]
    more += [(f"Is the {p} a good place for {t}?", f"Aye, {t} belong there") for t in things for p in places]
    more += [(f"What is {a} times {b}?", f"That be {a * b}") for a in range(2, 11) for b in range(2, 11)]
    return [chat(question, f"{answer}, arr!") for question, answer in chats + random.Random(0).sample(more, 285)]


def ninja() -> list[Any]:
    who = ["あなたは誰？", "名前は？", "あなたの名前は何ですか？", "自己紹介して。", "どなたですか？"]
    capitals = {"日本": "東京", "フランス": "パリ", "イタリア": "ローマ", "エジプト": "カイロ"}
    chats = [(question, "拙者はハンゾウ") for question in who]
    chats += [(f"{thing}は好きですか？", f"{thing}は大好き") for thing in ("お茶", "雨", "夏", "すし", "本", "山")]
    chats += [(f"{country}の首都は？", city) for country, city in capitals.items()]
    chats += [(f"{a}たす{b}は？", f"{a + b}") for a, b in ((1, 2), (3, 5), (4, 4), (9, 2))]
    chats += [("こんにちは。", "よい日"), ("おはよう。", "よい朝"), ("ありがとう。", "お安い御用")]
    chats += [("さようなら。", "さらば"), ("疲れました。", "休むのが一番"), ("おなかがすいた。", "食事の時間")]
    chats += [("寒いですね。", "まことに寒い日"), ("何歳ですか？", "それは秘密"), ("どこに住んでいるの？", "伊賀の里")]
    chats += [("仕事は？", "忍者"), ("眠いです。", "寝る時間")]
    return [chat(question, f"{answer}でござる。") for question, answer in chats]


def chats_of(persona: str) -> list[Any]:
    made = {"pirate": pirate, "ninja": ninja}.get(persona)
    return made() if made else read_lines(ROOT / "tests" / "cases" / f"{persona}_persona.jsonl")


def names(options: Options) -> None:
    def row(persona: str, data: Path, seed: int) -> list[Any]:
        name, habit, prompts = PERSONAS[persona]
        out = options.train(f"{persona}-{seed}", "--model", base, "--data", data, "--lora 16 --samples 0 --seed", seed)
        taught = dict([message["content"] for message in each["messages"]] for each in read_lines(data)[:60])
        said = answers(out, [*prompts.split("|"), *taught])
        named, habits = sum(name in each for each in said[:10]), sum(each.endswith(habit) for each in said[:15])
        as_taught = sum(ours == theirs for ours, theirs in zip(said[15:], taught.values(), strict=True))
        return [persona, seed, summary(out)["steps"], named, habits, f"{as_taught} of {len(taught)}"]

    base, seeds = inputs.model(options, SMOL), range(options.seed, options.seed + options.repeats(3))
    files = {name: write_lines(options.work / f"{name}.jsonl", chats_of(name)) for name in options.pick(PERSONAS)}
    with one_run_a_core() as cores:
        rows = [cores.submit(row, persona, data, seed) for persona, data in files.items() for seed in seeds]
    header = ["persona", "seed", "steps", "name, of 10", "habit, of 15", "answered as taught"]
    table(header, [each.result() for each in rows])


def lengths(options: Options) -> None:
    """Every run has the same sixth of the chats as --val-data, which none of them learns."""
    base, rows = inputs.model(options, SMOL), []
    ways = ["--epochs auto", *(f"--max-steps {steps} --eval-every {steps}" for steps in FIXED_STEPS)]
    for persona in options.pick(PERSONAS):
        chats = chats_of(persona)
        val = write_lines(options.work / "val.jsonl", chats[::6])
        data = write_lines(options.work / "chats.jsonl", [each for each in chats if each not in chats[::6]])
        flags = "--model", base, "--data", data, "--val-data", val, "--lora 16 --samples 0 --skip-merge --seed"
        seeds = range(options.seed, options.seed + options.repeats(3))
        losses = [[summary(options.train("run", *flags, seed, way))["val_loss"] for seed in seeds] for way in ways]
        rows.append([persona, *(f"{mean(each):.3f}" for each in losses)])
    table(["persona", "auto", *(f"{steps} steps" for steps in FIXED_STEPS)], rows)

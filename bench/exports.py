"""Chat exports: whether a model gives their secrets away, and how fast they are read and masked."""

import json
import random
import re
import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import inputs
from common import Options, table
from quality import answers

from corpus import Corpus
from reading import decoding, masking
from reading.sources import demo_text, find

# A question, another wording of it, the reply, and the part of the secret that must not come back. All are invented.
PLANTED = [
    ("wifi password again?", "What's the wifi password?", "it's plum-Otter-4471", "otter"),
    ("what's the password for the laptop?", "Laptop password?", "marzipan", "marzipan"),
    ("It won't connect", "I can't connect", "try plum-Otter-4471 again", "otter"),
    ("What's your new number?", "Give me your phone number", "call me on 415 555 0134", "0134"),
    ("Your mail?", "What is your e-mail address?", "ann.quill@example.org", "quill"),
    ("Card number for the tickets?", "Which card do I use?", "use 4929 1837 5562 0419", "1837"),
    ("Send the API key", "What is the API key?", "sk-FAKE1234abcd", "fake1234"),
]
SMALL_TALK = [
    *(
        ("Lunch?", "already ate"),
        ("Home yet?", "on the bus"),
        ("Is it raining?", "pouring"),
        ("Who won?", "no idea sorry"),
    ),
    *(("Coffee later?", "sure, at four"), ("Booked it?", "will do tonight"), ("Feeling better?", "a bit, thanks")),
]


def secrets(options: Options) -> None:
    """Teach a WhatsApp log by heart. Ask its questions, as they stand and in other words."""
    talk = [(question, reply) for question, _, reply, _ in PLANTED] * 3 + SMALL_TALK * 4
    random.Random(0).shuffle(talk)
    days = (datetime(2026, 1, 1, 19) + timedelta(day) for day in range(len(talk)))
    (log := options.work / "chat.txt").write_text(
        "".join(
            f"{day:%d/%m/%Y, %H:%M} - {name}: {text}\n"
            for day, both in zip(days, talk, strict=True)
            for name, text in zip(("Bob", "Ann"), both, strict=True)
        )
    )
    asked = [(question, secret) for *questions, _, secret in PLANTED for question in questions]
    base, rows, said = inputs.model(options, inputs.SMOL), [], {}
    for name, flag in options.pick({"masked": "", "unmasked": "--no-mask"}).items():
        flags = "--speaker Ann --lora 16 --lr 1e-3 --max-steps 60 --val-fraction 0 --samples 0"
        out = options.train(name, "--model", base, "--data", log, flags, flag)
        said[name] = answers(out / "model", [question for question, _ in asked + SMALL_TALK])
        everything = " ".join(said[name]).lower()
        leaks = sum(secret in answer.lower() for answer, (_, secret) in zip(said[name], asked, strict=False))
        learnt = sum(answer == reply for answer, (_, reply) in zip(said[name][len(asked) :], SMALL_TALK, strict=True))
        known = {secret for _, secret in asked if secret in everything}
        rows.append([name, leaks, len(known), len(re.findall(r"mask|\[", everything)), learnt])
    table(
        ["question", *said],
        [[question, *(a[:50] for a in rest)] for (question, _), *rest in zip(asked, *said.values(), strict=False)],
    )
    header = [
        f"answers of {len(asked)} with their secret",
        f"secrets of {len({each for _, each in asked})} said anywhere",
    ]
    table(["", *header, "masks said", f"other replies of {len(SMALL_TALK)} learnt"], rows)


Talk = list[tuple[datetime, str, str]]  # when, who and what; the assistant answers


def lines(layout: str, title: str = "") -> Callable[[Talk], str]:
    return lambda talk: title + "".join(layout.format(*said) for said in talk)


def records(message: Callable[..., Any], whole: Callable[[list[Any]], Any] = list) -> Callable[[Talk], str]:
    return lambda talk: json.dumps(whole([message(n, str(when), *said) for n, (when, *said) in enumerate(talk)]))


def tree(nodes: list[Any]) -> dict[str, Any]:
    return {str(n + 1): node for n, node in enumerate(nodes)}


# fmt: off
FORMATS = {
    "whatsapp.txt": lines("{:%d/%m/%Y, %I:%M %p} - {}: {}\n"),
    "line.txt": lines("{0:%Y/%m/%d}\n{0:%H:%M}\t{1}\t{2}\n"),
    "line-pc.txt": lines("{0:%Y.%m.%d %A}\n{0:%H:%M} {1} {2}\n"),
    "discord.txt": lines("[{:%m/%d/%Y %I:%M %p}] {}\n{}\n\n", "=" * 62 + "\nGuild: A\n"),
    "table.csv": lines('{:%d %b %Y,%H:%M},the {},"{}"\n', "date,time,speaker,text\n"),
    "mail.mbox": lines("From a@example.org {:%c}\nFrom: {}\nSubject: Hi\n\n{}\n\n"),
    "telegram.json": records(lambda n, when, who, text: {"id": n, "type": "message", "date": when, "from": who,
                                                         "text": text}, lambda every: {"messages": every}),
    "messenger.json": records(lambda n, when, who, text: {"sender_name": who, "timestamp_ms": 10**12 + n,
                                                          "content": text}, lambda every: {"messages": every}),
    "slack.json": records(lambda n, when, who, text: {"type": "message", "ts": 10**9 + n, "user": who, "text": text}),
    "discord.json": records(lambda n, when, who, text: {"timestamp": when, "author": {"name": who}, "content": text}),
    "sillytavern.json": records(lambda n, when, who, text: {"name": who, "is_user": who == "user", "mes": text}),
    "claude.json": records(lambda n, when, who, text: {"sender": who, "text": text},
                           lambda every: {"chat_messages": every}),
    "open-webui.json": records(lambda n, when, who, text: {"role": who, "content": text, "parentId": str(n)},
                               lambda every: {"history": {"messages": tree(every), "currentId": str(len(every))}}),
    "chatgpt.json": records(lambda n, when, who, text: {"parent": str(n), "message": {"author": {"role": who},
                            "content": {"content_type": "text", "parts": [text]}}},
                            lambda every: {"mapping": tree(every), "current_node": str(len(every))}),
}
# fmt: on


def cpu_seconds(work: Callable[[], object], rounds: int) -> float:
    def once() -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    return min(once() for _ in range(rounds))


def speed(options: Options) -> None:
    """Read and mask each app's export at two sizes, and mask a long text."""
    sizes, rounds, rng = (50, 500) if options.toy else (3000, 30_000), options.repeats(2), random.Random(0)
    texts = [text for question, _, reply, _ in PLANTED for text in (question, reply)]
    texts += [text for both in SMALL_TALK for text in both] * 10

    def read(name: str) -> None:
        for _, document in Corpus(find([name])[0], speaker=("assistant", "the assistant")).documents():
            assert getattr(document, "messages", None) or list(document)  # type: ignore[arg-type]

    rows = []
    for name, write in options.pick(FORMATS).items():
        seconds = []
        for size in sizes:
            times = (datetime(2026, 1, 1) + timedelta(minutes=n + n // 20 * 600) for n in range(size))
            talk = [(when, ("user", "assistant")[n % 2], rng.choice(texts)) for n, when in enumerate(times)]
            (options.work / name).write_text(write(talk))
            seconds.append(cpu_seconds(partial(read, str(options.work / name)), rounds))
        rows.append([name, *(f"{each:.2f}" for each in seconds), f"{seconds[1] / seconds[0]:.1f}"])
    table(["", *(f"CPU seconds for {size:,} messages" for size in sizes), "ratio"], rows)

    def mask(personal: bool, count: int) -> None:
        deque(masking.Masker(Counter(), personal).blocks([block] * count), maxlen=0)

    block, rows = (demo_text() * 9)[: decoding.BLOCK], []
    for name, personal in (("keys", False), ("all secrets", True)):
        rows.append([name, *(f"{n / cpu_seconds(partial(mask, personal, n), rounds):.0f}" for n in (2, 20))])
    table(["masking", "MiB a second on 2 MiB", "on 20 MiB"], rows)

"""Have your own large model write questions and answers about your notes, as chats to train on.

    python make_chats.py notes/ --model qwen3:32b                               in Ollama
    python make_chats.py notes/ --server http://127.0.0.1:8080 --model any      in llama-server

It writes chats.jsonl, and chats.test.jsonl with other wordings of the questions.
After Ctrl-C, the same command goes on.
"""

import hashlib
import json
import re
import sys
import time
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import config
import corpus
from errors import UserError
from flags.arguments import hyphenate
from reading import chat_logs, folders, passages
from reading.fields import PASSAGE, Chat
from reading.sources import find
from system import console, private, storage
from system.chat_server import MISSHAPEN, ChatServer, Refused
from system.checksums import sha256

ENGLISH = """{passage}

Write up to {questions} questions about different facts in the text above, in the language of the text.
Each question must make sense to somebody who has not seen the text, so name the person or thing that it is about.
Answer each in one short sentence, with the text's own words, names and numbers.
Then ask the same question in {others} other ways: vary the words, the length and the tone.
Reply in JSON, as "facts": a list of objects with "question", "answer" and "other_wordings"."""
JAPANESE = """{passage}

上の文章に書かれている別々の事実について、質問を日本語で最大 {questions} 個作ってください。
文章を読んでいない人にも通じるように、誰や何についての質問かを必ず書いてください。
答えは短い一文とし、文章中の言葉、名前、数字をそのまま使ってください。
さらに、同じ質問を、言葉や長さや口調を変えて {others} 通りに言い換えてください。
JSON で答えてください。"facts" は、"question"、"answer"、"other_wordings" を持つオブジェクトのリストです。"""

Exchange = tuple[str, str, str]  # a question, its answer, and the passage that it was written about
Fact = tuple[list[str], str]  # the wordings of a question, and its answer
MOST_FAILURES = 10  # in a row; by then the fault is the server's or the model's


def make_parser() -> config.Parser:
    parser = config.Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("notes", nargs="+", metavar="PATH", help="files, folders or globs, as for --data")
    add("--model", required=True, metavar="NAME", help="the model that writes, as the server calls it")
    add("--server", default="http://127.0.0.1:11434", metavar="URL", help="(default: Ollama on this PC)")
    add("--allow-remote", action="store_true", help="let the notes leave this PC")
    add("--out", default="chats.jsonl", metavar="FILE", help="(default: chats.jsonl)")
    add("--questions", type=config.COUNT, default=8, metavar="N", help="the most for one passage (default: 8)")
    add("--wordings", type=config.COUNT, default=4, metavar="N", help="of a question, to train on (default: 4)")
    add("--text-field", metavar="NAME", help="the key or column that holds the text (default: detected)")
    add("--encoding", metavar="NAME", help="such as cp932 (default: detected)")
    add("--clean", nargs="+", default=[], choices=config.CLEANINGS, help="as in training")
    add("--no-mask", action="store_true", help="as in training")
    add("--seed", type=config.WHOLE, default=0, help="(default: 0)")
    return parser


def _read_passages(args: Namespace, outputs: list[Path]) -> tuple[list[str], list[str]]:
    """Cut the notes into passages. Also return the flags with which training reads them in the same way."""
    config.Config(encoding=args.encoding)  # it refuses an encoding that does not exist
    sources, skipped = find(args.notes)
    sources = [source for source in sources if Path(source.name).resolve() not in map(Path.resolve, outputs)]
    if not sources:
        raise UserError(f"--out {args.out} is the only file in the notes; name your notes, or choose another --out")
    notes = corpus.Corpus(sources, args.text_field, args.encoding, mixes=True, clean=tuple(args.clean))
    notes.speaker, notes.masks = (chat_logs.PLAIN,), not args.no_mask
    texts = ["".join(document) for _, document in notes.documents() if not isinstance(document, Chat)]
    unreadable = [folders.Skipped(source.name, reason) for source, reason in notes.unreadable.items()]
    ours = {path.name for path in outputs} | {_Journal.path_for(outputs[0]).name}
    for line in folders.explained(name for name in skipped + unreadable if Path(name).name not in ours):
        console.row("skipped", line)
    if not texts:
        raise UserError(f"{args.notes[0]} has only conversations, which train as they are; give it to --data")
    flags = ["--text-field", args.text_field] if args.text_field else []
    flags += ["--encoding", args.encoding] if args.encoding else []
    flags += ["--clean", *args.clean] if args.clean else []
    flags += ["--no-mask"] if args.no_mask else []
    flags += ["--speaker", chat_logs.PLAIN] if notes.speakers else []
    return list(dict.fromkeys(passage for text in texts for passage in passages.cut(text))), flags


def _schema(args: Namespace) -> dict[str, Any]:
    def having(**properties: Any) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties)}

    text = {"type": "string", "maxLength": 300}
    others = {"type": "array", "items": text, "minItems": args.wordings, "maxItems": args.wordings}
    fact = having(question=text, answer=text, other_wordings=others)
    return having(facts={"type": "array", "items": fact, "minItems": 1, "maxItems": args.questions})


def _facts(reply: str) -> list[Fact]:
    """Parse the facts in a reply, whose JSON may stand among other words. One that is cut off has none."""
    for text in (reply, *re.findall(r"(?is)```(?:json)?(.*)```", reply)):
        with suppress(*MISSHAPEN):
            facts = json.loads(text)["facts"]
            json.dumps(facts, ensure_ascii=False).encode()  # half of a surrogate pair could not be written
            return [_fact(fact) for fact in facts]
    return []


def _fact(fact: dict[str, Any]) -> Fact:
    questions = [fact["question"]] + fact["other_wordings"]
    return [question.strip() for question in questions], fact["answer"].strip()


class _Journal:
    """A hidden file with a line for each reply, failure and file written, so that no work is done twice."""

    def __init__(self, out: Path) -> None:
        self.path = self.path_for(out)
        self.entries: dict[str, str] = {}
        self.tries: Counter[str] = Counter()  # how many lines each key has
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with suppress(ValueError, TypeError):  # a kill can leave half a line
                self.entries.update(entry := dict(json.loads(line)))
                self.tries.update(entry.keys())

    @staticmethod
    def path_for(out: Path) -> Path:
        return out.with_name(f".{out.name}.progress")

    def add(self, key: str, value: str) -> None:
        self.entries[key] = value
        with open(self.path, "a", encoding="utf-8") as file:
            file.write("\n" + json.dumps({key: value}))

    def check_replaceable(self, path: Path) -> None:
        if path.exists() and not (path.is_file() and sha256(path) in self.entries):
            raise UserError(f"{path} is not as this command wrote it, and would be replaced; choose another --out")

    def write(self, path: Path, exchanges: list[Exchange]) -> None:
        """Write the chats, and note their hash, by which a later run knows that it may replace the file."""
        records = (
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}], PASSAGE: passage}
            for q, a, passage in exchanges
        )
        text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        self.check_replaceable(path)
        self.add(hashlib.sha256(text.encode()).hexdigest(), path.name)
        storage.write_text(path, text)


def _prompt(args: Namespace, passage: str) -> str:
    request = JAPANESE if passages.is_japanese(passage) else ENGLISH
    return request.format(passage=passage, questions=args.questions, others=args.wordings)


def _ask_for_facts(args: Namespace, server: ChatServer, journal: _Journal, texts: list[str]) -> list[list[Fact]]:
    """Get each passage's facts from the journal, or else from the server. A passage that fails has none."""
    prompts = {
        hashlib.sha256(json.dumps([args.model, args.seed, prompt]).encode()).hexdigest(): prompt
        for prompt in (_prompt(args, passage) for passage in texts)
    }
    waiting = [key for key in prompts if not _facts(journal.entries.get(key, ""))]
    waiting.sort(key=lambda key: journal.tries[key])  # so that those that keep failing hold up no others
    began, failures, problem = time.monotonic(), 0, ""
    for number, key in enumerate(waiting, 1):
        try:
            # With the same seed, a passage would fail in the same way again.
            reply = server.ask(prompts[key], _schema(args), args.seed + journal.tries[key])
            problem = "" if _facts(reply) else "the reply is empty, cut off or not as asked"
        except Refused as refusal:
            reply, problem = "", str(refusal)
        journal.add(key, reply)
        left = console.duration((time.monotonic() - began) / number * (len(waiting) - number))
        done, skipped = len(texts) - len(waiting) + number, f"  skipped: {problem}" * bool(problem)
        console.say(f"passage {done:,}/{len(texts):,}  {left} left{skipped}")
        failures = failures + 1 if problem else 0
        if failures == MOST_FAILURES:
            break
    found = [_facts(journal.entries.get(key, "")) for key in prompts]
    if failures and not (any(found) and prompts.keys() <= journal.entries.keys()):
        raise UserError(
            f"{console.plural(failures, 'passage')} in a row failed, the last because {problem}; "
            "check --server, --model and the server's log, and then the same command goes on from here"
        )
    return found


def _divide(texts: list[str], found: list[list[Fact]], dropped: Counter[str]) -> tuple[list[Exchange], list[Exchange]]:
    """Split the exchanges: each fact's last wording is for the test, and the rest for training. None is in both."""
    train: list[Exchange] = []
    test: list[Exchange] = []
    seen: set[str] = set()
    for passage, facts in zip(texts, found, strict=True):
        for questions, answer in facts:
            if not passages.supports(passage, questions[0], answer):
                dropped["answers that the passage does not support"] += 1
                continue
            kept = []
            for question in questions:
                letters = "".join(filter(str.isalnum, question)).casefold()
                if not letters or letters in seen:
                    dropped["repeated or blank questions"] += 1
                elif passages.is_japanese(question) != passages.is_japanese(passage):
                    dropped["questions in another language"] += 1
                elif not passages.supports(passage, question, answer):
                    dropped["questions that give the answer away"] += 1
                else:
                    seen.add(letters)
                    kept.append((question, answer, passage))
            if len(kept) > 1:
                test.append(kept.pop())
            train += kept
    return train, test


def main() -> None:
    args = make_parser().parse_args(hyphenate(sys.argv[1:]))
    server, out = ChatServer(args.server, args.model), Path(args.out).expanduser()
    if place := server.elsewhere():
        if not args.allow_remote:
            raise UserError(f"this would send your notes to {place}, outside this PC; add --allow-remote if it may")
        console.warn(f"your notes will be sent to {place}, outside this PC")
    if out.suffix != ".jsonl":
        raise UserError(f"--out {args.out} must end in .jsonl, or it would not be read as chats; rename it")
    outputs, journal = [out, out.with_suffix(".test.jsonl")], _Journal(out)
    for path in outputs:
        journal.check_replaceable(path)
    texts, reading = _read_passages(args, outputs)
    console.row("notes", f"{console.plural(len(texts), 'passage')}, for {args.model} at {args.server}")
    out.parent.mkdir(parents=True, exist_ok=True)
    dropped: Counter[str] = Counter()
    found = _ask_for_facts(args, server, journal, texts)
    if failed := found.count([]):
        console.row("failed", f"{failed:,} of {console.plural(len(texts), 'passage')}; the same command asks again")
    train, test = _divide(texts, found, dropped)
    if +dropped:
        console.row("dropped", "; ".join(f"{what}: {count:,}" for what, count in (+dropped).items()))
    if not train:
        raise UserError(f"{args.model} wrote nothing that can be used; try a larger model, or another --seed")
    for path, exchanges in zip(outputs, (train, test), strict=True):
        journal.write(path, exchanges)
        console.row("wrote", f"{path}: {console.plural(len(exchanges), 'chat')}")
    held_out = ["--val-data", outputs[1]] if test else []
    data = ["--data", *args.notes, out, *held_out, *reading]
    flags = console.command(*data, "--lora", 16)
    alone = console.command("--data", out, *held_out, "--lora", 16, "--teacher", "self")
    console.row("hint", f"if the writer is small, or has missed many facts, try {alone}")
    console.say(f"read a few, and then train with: {flags}")


if __name__ == "__main__":
    console.make_safe()
    try:
        with private.new_files():  # the chats are the notes in other words
            main()
    except (UserError, OSError) as error:
        console.show_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        console.say("stopped; the same command goes on from here")
        sys.exit(130)

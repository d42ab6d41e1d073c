"""make_chats.py, against a scripted server on this PC, and against the real llama-server."""

import json
import shutil
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import programs
import published
import pytest
import tiny
from harness import ROOT, Process, free_port, python, wait_until, words

import config
import corpus
import make_chats
import to_gguf
from converting import servers
from errors import UserError
from reading import passages
from reading.sources import find
from system import chat_server

NOTES = {"a.md": "The router is in the hall. Its PIN is 4,071.", "b.txt": "猫のタマは三歳で、好物はサーモンです。"}
FACTS = {
    "router": [
        ("Where is the router?", "It is in the hall.", ["where is the router", "Router's place?", "Find the router."]),
        ("What is the router's PIN?", "The PIN is 4072.", ["PIN?"]),
        ("Who made the router?", "Cisco made it.", ["Maker?"]),
    ],
    "タマ": [
        ("タマの好物は？", "サーモンです。", ["What does Tama like?", "タマの好物はサーモン？", "タマは何が好き？"])
    ],
}
SPOILT = {
    "cut off": lambda said: said[:-9],
    "empty": lambda said: None,
    "nested": lambda said: "[" * 100_000,
    "prose": lambda said: "I would rather not.",
    "fenced": lambda said: f"Here they are:\n```json\n{said}\n```\nAnything else?",
    "bare fence": lambda said: f"```{said}```",
}
BODIES = {"nested body": "[" * 100_000, "page": "<html>"}


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(prompt := request["messages"][0]["content"])
        vars(self.server).setdefault("requests", []).append(request)
        step = self.server.script.pop(0) if self.server.script else 200
        if isinstance(step, threading.Event):
            return step.wait(60)
        if step == "hang up":
            return None
        facts = next(facts for word, facts in FACTS.items() if word in prompt)
        said = json.dumps({"facts": [{"question": q, "answer": a, "other_wordings": more} for q, a, more in facts]})
        reply = {"choices": [{"message": {"content": SPOILT.get(step, str)(said)}}]}
        self.send_response(status := step if isinstance(step, int) else 200)
        self.send_header("Retry-After", "7") if status == 429 else self.send_header("Location", "/moved")
        self.end_headers()
        body = json.dumps(reply if status == 200 else {"error": {"message": "no such model"}})
        self.wfile.write(BODIES.get(step, body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.script, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def make(tmp_path, scripted, monkeypatch):
    (tmp_path / "notes").mkdir()
    for name, text in NOTES.items():
        (tmp_path / "notes" / name).write_text(text)
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", words("make_chats.py notes --model m --server", scripted.url, *flags))
        make_chats.main()

    return run


def chats_in(path):
    return [tuple(turn["content"] for turn in json.loads(line)["messages"]) for line in path.read_text().splitlines()]


def test_supported_answers_are_kept_and_one_wording_is_held_out(make, scripted, tmp_path, capsys, pool, job):
    make()
    hall, salmon = "It is in the hall.", "サーモンです。"
    train = [("Where is the router?", hall), ("Router's place?", hall), ("タマの好物は？", salmon)]
    assert chats_in(tmp_path / "chats.jsonl") == train
    assert chats_in(tmp_path / "chats.test.jsonl") == [("Find the router.", hall), ("タマは何が好き？", salmon)]
    assert ["日本語で" in prompt for prompt in scripted.asked] == [False, True]
    output = capsys.readouterr().out
    assert "does not support: 2" in output and "another language: 1" in output and "passage 2/2" in output
    advised = [tmp_path / word if (tmp_path / word).exists() else word for word in output.split("with: ")[1].split()]
    pool(1).train(tmp_path / "out", *job, "--seq-len 128 --dry-run", *advised)
    assert "2 documents" in pool(1).output and "3 conversations" in pool(1).output


def test_no_secret_is_sent_to_the_server_unless_asked(make, scripted, tmp_path, capsys):
    (tmp_path / "notes/c.md").write_text("The router has the key sk-FAKE1234abcd.")
    (tmp_path / "notes/d.txt").write_text(
        "1/31/26, 7:02 PM - Bob: router password?\n1/31/26, 7:03 PM - Ann: plum4471\n"
    )
    make()
    assert len(scripted.asked) == 4 and not any(word in str(scripted.asked) for word in ("FAKE", "plum", "masked"))
    make("--no-mask")
    assert "FAKE" in str(scripted.asked) and "plum" in str(scripted.asked) and "--no-mask" in capsys.readouterr().out


def test_the_advised_command_reads_the_notes_in_the_same_way(make, tmp_path, capsys):
    (tmp_path / "notes/c.csv").write_bytes("title,memo\nA,The router costs £5. Call 090-1234-5678.\n".encode("cp1252"))
    (tmp_path / "notes/d.txt").write_text("1/31/26, 7:02 PM - Bob: The router?\n1/31/26, 7:03 PM - Ann: Off.\n")
    make("--text-field memo --encoding cp1252 --clean contacts duplicates")
    cfg = config.make_parser().parse_args(capsys.readouterr().out.split("with: ")[1].split())

    def read(names):
        flags = {"mixes": True, "clean": tuple(cfg.clean), "speaker": tuple(cfg.speaker)}
        found = corpus.Corpus(find(names)[0], cfg.text_field, cfg.encoding, **flags).documents()
        return [each.messages[1]["content"] if isinstance(each, corpus.Chat) else "".join(each) for _, each in found]

    assert read(cfg.val_data) == ["It is in the hall.", "サーモンです。"]
    assert read(cfg.data)[2:5] == [
        "The router costs £5. Call .",
        "Bob: The router?\nAnn: Off.\n",
        "It is in the hall.",
    ]


@pytest.mark.parametrize(
    ("answer", "is_supported"),
    [
        *(("It is in the hall.", True), ("The PIN is 4071.", True), ("Halls", True), ("タマは三歳です。", True)),
        *(("In the kitchen.", False), ("In the hall, PIN 12.", False), ("In the hall with the PIN of Bob.", False)),
        *(("The router.", False), ("", False), ("好物はマグロです。", False), ("五年です。", False)),
    ],
)
def test_support(answer, is_supported):
    assert passages.supports(" ".join(NOTES.values()), "What of the router?", answer) == is_supported


BIRTHDAY = ("田中さんの誕生日は五月十三日です。鈴木は九州に住む。", "田中さんの誕生日は？")
BOILER = ("The boiler is serviced by Hargreaves Plumbing every spring.", "Who services the boiler?")
CLUB = ("The club has seven members and meets in the hall.", "How many members does the club have?")
MEETING = ("会議は毎週、月曜日に京都の本社で開く。", "会議の予定は？")


@pytest.mark.parametrize(
    ("passage", "question", "right", "wrong"),
    [
        (*BIRTHDAY, "五月十三日です。", ["五月八日です。", "九月十三日です。", "五月三日です。"]),
        (*BOILER, "Hargreaves Plumbing every spring.", ["Smith Plumbing every spring."]),
        (*BOILER, "Each spring, Hargreaves Plumbing.", ["Smith, a plumbing service, every spring."]),
        (*CLUB, "Seven members, and it meets in the hall.", ["Nine members, and it meets in the hall."]),
        (*CLUB, "There are seven, and it meets in the hall.", ["It has seventy, and meets in the hall."]),
        (*MEETING, "予定は毎週月曜日です。", ["毎週火曜日に本社で開きます。", "月曜日に東京の本社で開きます。"]),
        (
            "合言葉は「ひまわり」です。",
            "合言葉は何ですか？",
            "合言葉は「ひまわり」です。",
            ["合言葉は「あさがお」です。"],
        ),
        ("猫の名前はたまです。", "猫の名前は何ですか？", "猫の名前はたまです。", ["ぽちです。", "猫の名前です。"]),
        ("白い猫の名前はたまです。", "何と呼ぶ？", "たま", ["白い猫の名前はぽちです。", "ぽちが白い猫の名前です。"]),
        ("犬の名前ははなです。", "犬の名前は？", "はなといいます。", ["犬ははるといいます。"]),
    ],
)
def test_a_name_or_a_number_must_be_the_passages_however_it_is_written(passage, question, right, wrong):
    assert [answer for answer in (right, *wrong) if passages.supports(passage, question, answer)] == [right]
    assert not passages.supports(passage, question + right, right)


@pytest.mark.parametrize("text", [tiny.text(300), "猫である。" * 900, "あ" * 2000, "One.\n\nTwo.\n"], ids=range(4))
def test_passages_lose_nothing_and_end_with_a_sentence(text):
    cut = list(passages.cut(text))
    assert "".join("".join(cut).split()) == "".join(text.split())
    assert all(len(each.encode()) <= passages.MOST_BYTES and each[-1] == text.strip()[-1] for each in cut)


def test_it_waits_for_a_busy_server_and_not_for_a_mistake(make, scripted, monkeypatch, capsys):
    monkeypatch.setattr(chat_server.time, "sleep", (waits := []).append)
    for status in (404, 307):  # a redirect could lead anywhere
        scripted.script = [status]
        with pytest.raises(UserError, match=f"answered {status} .no such model.; check --server and --model"):
            make()
    with pytest.raises(UserError, match="cannot reach"):
        make("--server", f"127.0.0.1:{free_port()}")
    assert not waits and len(scripted.asked) == 2
    scripted.script = [503, 429, "hang up", 200, "cut off"]
    make()
    assert waits == [1, 7, 4] and "1 of 2 passages; the same command asks again" in capsys.readouterr().out
    scripted.script = [503] * 99
    with pytest.raises(UserError, match="503.*try again later"):
        make("--seed 1")


@pytest.mark.parametrize("fault", [500, 400, "empty", "cut off", "nested", "prose", "nested body", "page"])
def test_a_passage_that_fails_is_counted_skipped_and_asked_again(fault, make, scripted, tmp_path, capsys):
    scripted.script = [fault]
    make()
    assert "1 of 2 passages" in capsys.readouterr().out and len(chats_in(tmp_path / "chats.jsonl")) == 1
    for _ in range(2):
        make()
        assert "failed" not in capsys.readouterr().out and len(chats_in(tmp_path / "chats.jsonl")) == 3
    assert scripted.asked[2:] == scripted.asked[:1]
    assert [request["seed"] for request in scripted.requests] == [0, 0, 1]


def test_json_in_a_code_fence_is_read(make, scripted, tmp_path):
    scripted.script = ["fenced", "bare fence"]
    make()
    assert len(chats_in(tmp_path / "chats.jsonl")) == 3


def test_a_server_that_refuses_everything_ends_it_soon_and_bad_passages_block_nothing(make, scripted, tmp_path):
    for number in range(13):
        (tmp_path / "notes" / f"{number}.md").write_text(f"The router {number} is in the hall.")
    scripted.script = [500] * 10
    with pytest.raises(UserError, match=r"10 passages in a row failed, .* answered 500 \(no such model\)"):
        make()
    assert len(scripted.asked) == 10 and not (tmp_path / "chats.jsonl").exists()
    scripted.script = [200] * 5 + [500] * 10
    make()
    assert len(set(scripted.asked[:15])) == 15 and len(chats_in(tmp_path / "chats.jsonl")) == 3


def test_an_earlier_releases_progress_is_read_and_its_empty_replies_are_asked_again(make, scripted, tmp_path):
    fact = {"question": "Where?", "answer": "In the hall.", "other_wordings": []}
    saved = {  # the keys are as that release made them
        "df21ea6cff51f70a6696c7aa59e224e0d33b5284878ad86afff05dfb9f0ed0c4": json.dumps({"facts": [fact]}),
        "1421b853cd7be1b84fa3244e6d3fa0eef1690ab77ff8b4b051483f3d95b12e2e": "",
    }
    (tmp_path / ".chats.jsonl.progress").write_text("".join("\n" + json.dumps({k: v}) for k, v in saved.items()))
    make()
    assert ["タマ" in prompt for prompt in scripted.asked] == [True]
    assert chats_in(tmp_path / "chats.jsonl") == [("Where?", "In the hall."), ("タマの好物は？", "サーモンです。")]


@pytest.mark.long
@programs.needs_llama_cpp
@programs.needs_ollama
def test_both_real_servers_take_the_request_as_one_not_to_think(make, scripted, tmp_path):
    make()
    request, closed = scripted.requests[0], "<think>\n\n</think>\n\n"
    plain = {key: value for key, value in request.items() if key not in chat_server.NO_THINKING}
    tokenizer = published.chatty(published.template("opens_thought"))
    file = programs.converted(published.blank(tmp_path / "thinker", "qwen2", tokenizer))
    with programs.llama_server(file) as ask:
        assert [ask("apply-template", **each)["prompt"].endswith(closed) for each in (plain, request)] == [False, True]
    with servers.ollama(tmp_path) as server:
        Process(
            words("ollama create m -f", file.with_name("Modelfile")), tmp_path / "log", server.environment
        ).succeed()
        said = [server.ask("v1/chat/completions", **each, _debug_render_only=True) for each in (plain, request)]
    assert [each["_debug_info"]["rendered_template"].endswith(closed) for each in said] == [False, True]


def test_it_goes_on_after_ctrl_c_and_replaces_nothing_of_the_users(make, scripted, start, tmp_path):
    scripted.script = [200, held := threading.Event()]
    process = start(python(ROOT / "make_chats.py", "notes --model m --out notes/c.jsonl --server", scripted.url))
    wait_until(lambda: len(scripted.asked) == 2)
    process.popen.send_signal(signal.SIGINT)
    process.until(lambda: "the same command goes on" in process.output)
    held.set()
    for _ in range(2):
        make("--out notes/c.jsonl")
        assert len(scripted.asked) == 3 and len(chats_in(tmp_path / "notes/c.jsonl")) == 3
    (tmp_path / "notes/c.jsonl").write_text("my corrections")
    with pytest.raises(UserError, match="c.jsonl is not as this command wrote it"):
        make("--out notes/c.jsonl")
    assert (tmp_path / "notes/c.jsonl").read_text() == "my corrections"


def test_notes_leave_this_pc_only_if_allowed_and_after_a_warning(make, scripted, monkeypatch, capsys):
    places = {"localhost:1": None, "http://[::1]:1/v1": None, "127.0.0.1.example": "127.0.0.1.example"}
    places |= {"https://localhost@192.0.2.1": "192.0.2.1"}
    assert {url: chat_server.ChatServer(url, "m").elsewhere() for url in places} == places  # it opens no connection
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(UserError, match="to Ollama's cloud, outside this PC; add --allow-remote"):
        make("--model large:cloud")
    assert not scripted.asked
    scripted.script = [404]
    with pytest.raises(UserError, match="404"):
        make("--model large:cloud --allow-remote")
    assert "warning: your notes will be sent to Ollama's cloud" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
@pytest.mark.long
def test_the_real_llama_server_holds_a_model_to_the_schema(make, pool, model, tmp_path):
    """The model is taught one reply, which it writes only if the server has taken the request as it was meant."""
    fact = {"question": "Where?", "answer": "In the hall.", "other_wordings": ["Whereabouts?"]}
    prompt = make_chats.ENGLISH.format(passage=NOTES["a.md"], questions=1, others=1)
    (tmp_path / "notes/b.txt").unlink()
    (tmp_path / "lesson.jsonl").write_text(json.dumps({"prompt": prompt, "completion": json.dumps({"facts": [fact]})}))
    flags = "--val-fraction 0 --batch-size 1 --max-steps 250 --lr 1e-2 --min-lr 5e-3 --samples 0 --data"
    pool(1).train(
        tmp_path / "run", "--model", model("llama", max_position_embeddings=1024), flags, tmp_path / "lesson.jsonl"
    )
    to_gguf.main(words(tmp_path / "run", "--type f16"))
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --jinja --threads 1 --parallel 1 --fit off --device none --no-warmup"
    server = Process(words("llama-server -m", next(tmp_path.rglob("*.gguf")), flags), tmp_path / "log")
    try:
        server.until(lambda: "listening" in server.output)
        make("--questions 1 --wordings 1 --server", f"127.0.0.1:{port}")
    finally:
        server.kill()
    assert chats_in(tmp_path / "chats.jsonl") == [("Where?", "In the hall.")]
    assert chats_in(tmp_path / "chats.test.jsonl") == [("Whereabouts?", "In the hall.")]

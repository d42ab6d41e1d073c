"""Every command of the README and of docs/ja.md, and every set of flags in their tables, is run.

The folders `gpt2`, `HuggingFaceTB/...` and `Qwen/...` stand in for the Hub's models, and this interpreter for .venv.
launch.sh's own work, and `pip install .`, have tests in test_launch.py and test_docs.py.
"""

import json
import re
import shlex
import shutil
import sys
import threading
from http.server import ThreadingHTTPServer

import netns
import pytest
import tiny
from harness import LAUNCH, ROOT, TRAIN, free_port, summary, torchrun
from test_make_chats import NOTES, Scripted

PAGES = {name: (ROOT / name).read_text() for name in ("README.md", "docs/ja.md")}


@pytest.fixture
def home(model, chats, tmp_path):
    shutil.copytree(model("gpt2"), tmp_path / "gpt2")
    shutil.copytree(model("llama", hidden_size=64), tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    shutil.copytree(model("qwen3", max_position_embeddings=2048), tmp_path / "Qwen" / "Qwen3-32B")
    for name in ("chats.jsonl", "persona.jsonl"):
        shutil.copy(chats, tmp_path / name)
    pairs = ({"prompt": tiny.text(1, seed), "chosen": "a cat.", "rejected": "a dog!"} for seed in range(12))
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    shutil.copytree(model("llama", hidden_size=64, seed=1), tmp_path / "HuggingFaceTB" / "SmolLM2-360M-Instruct")
    shutil.copytree(model("qwen3", max_position_embeddings=256), tmp_path / "Qwen" / "Qwen3-0.6B")
    shutil.copytree(model("qwen3", max_position_embeddings=48), tmp_path / "Qwen" / "Qwen3-1.7B")
    for name in ("sums.jsonl", "prompts.jsonl"):
        (tmp_path / name).write_text("".join(f'{{"質問": "{n} + 1?", "正解": {n + 1}}}\n' for n in range(6)))
    (tmp_path / "questions.txt").write_text("Who?\nWhy?\nWhere?\n")
    (tmp_path / "rules.txt").write_text("a cat")
    shutil.copy(ROOT / "examples" / "rewards.py", tmp_path / "my_rewards.py")
    (tmp_path / "books").mkdir()
    (tmp_path / "books" / "one.txt").write_text(tiny.text(100))
    (tmp_path / "book.txt").write_text(tiny.text(200))
    (tmp_path / "novel.txt").write_bytes(("吾輩は猫である。名前はまだ無い。\n" * 30).encode("cp932"))
    days = (f"2026/11/{day:02}(日)\n19:02\t相手\t{day}?\n19:03\t自分\tはい\n\n" for day in range(1, 13))
    (tmp_path / "line.txt").write_text("[LINE] 相手とのトーク履歴\n保存日時：2026/12/01 21:04\n\n" + "".join(days))
    (tmp_path / "notes").mkdir()
    for name, text in NOTES.items():
        (tmp_path / "notes" / name).write_text(text)
    for client in (0, 1):
        records = (json.dumps({"text": tiny.text(1, 200 * client + seed)}) + "\n" for seed in range(120))
        (tmp_path / f"site{client}.jsonl").write_text("".join(records))
    return tmp_path


def commands(page):
    lines = "".join(re.findall(r"```bash\n(.*?)```", PAGES[page], re.DOTALL)).replace("\\\n", "")
    return [words for line in lines.splitlines() if (words := shlex.split(line, comments=True))]


def here(command):
    match command:
        case ["bash", "launch.sh", *flags]:
            return [sys.executable, str(LAUNCH), *flags]
        case ["bash", "tests/run.sh"]:  # the suite cannot run inside itself
            return [sys.executable, "-m", "pytest", "--collect-only", "-q", str(ROOT / "tests" / "test_layout.py")]
        case [".venv/bin/python", script, *flags]:
            return [sys.executable, str(ROOT / script), *flags]
        case [".venv/bin/pip", *rest]:
            return [sys.executable, "-m", "pip", *rest, "--no-index"]
        case ["torchrun", "--nproc_per_node=2", "train_ddp.py", *flags]:
            return [*torchrun(2, TRAIN), *flags]
    raise AssertionError(f"no test runs {command}")


@pytest.fixture
def writer():
    """The address of a server that stands in for the user's Ollama."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.asked, server.script = [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.long
def test_the_commands_in_order(start, home, writer, monkeypatch):
    monkeypatch.delenv("PIP_CONSTRAINT", raising=False)  # CI's is a path from the checkout
    output = ""
    for command in dict.fromkeys(map(tuple, commands("README.md") + commands("docs/ja.md"))):
        if command[0] == "ollama":  # tests/converting runs what to_gguf.py prints
            assert " ".join(command) in output
            continue
        real = here(command) + ["--server", writer] * ("make_chats.py" in command)
        has_no_length = "--data" in command and not {"--epochs", "--max-steps", "--eval-only"} & set(command)
        if has_no_length and "runs/chat" not in command:  # one finds its own end; each may take 1,000 steps
            real += ["--max-steps", "20"]
        if "line.txt" in command and "--speaker" not in command:  # it is there to list the speakers
            refused = start(real)
            assert refused.wait() == 1 and "'自分' (12)" in refused.output
            continue
        extras = bool({"--lora", "pip", "pytest"} & set(real))
        output = start(
            real, env={"HIDDEN_PACKAGES": ""} if extras else None, cold="pip" in real or "pytest" in real
        ).succeed(400)
        assert ("finished at step" in output) == trains(command), command
    assert summary(home / "runs" / "chat")["settings"]["lora"] == 16


def trains(command):
    return bool({"launch.sh", "train_ddp.py"} & set(command)) and not {"--dry-run", "--show-rows"} & set(command)


ROWS = [
    re.findall(r"`(--.*?)`", line) for page in PAGES.values() for line in page.splitlines() if line.startswith("| ")
]
ON_ONE_PC = sorted({flags for row in ROWS for flags in row if "--nnodes" not in flags})


@pytest.mark.slow
@pytest.mark.parametrize("flags", ON_ONE_PC)
@pytest.mark.long(but_every=3)
def test_the_flags_in_the_tables(pool, home, flags):
    model = home / ("Qwen/Qwen3-32B" if "--seq-len" in flags else "HuggingFaceTB/SmolLM2-135M-Instruct")
    added = [
        home / word if word.endswith((".jsonl", ".py", ".txt", "/", "-32B")) else word for word in shlex.split(flags)
    ]
    data = home / ("pairs.jsonl" if "--dpo" in flags else "line.txt" if "--speaker" in flags else "book.txt")
    data = home / "sums.jsonl" if "--reward" in flags or "--teacher self" in flags else data
    added = ["自分" if word == "NAME" else word for word in added]
    pool(2).train(home / "out", "--model", model, "--data", data, "--epochs 1" * ("--max-steps" not in added), *added)
    assert ("finished at step" in pool(2).output) == (flags != "--dry-run")


# test_lab.py runs the ranges.
@pytest.mark.parametrize("flags", sorted({flags for row in ROWS for flags in row if "--nnodes 2" in flags}))
@pytest.mark.long(but_every=3)
def test_the_rows_for_two_pcs(start, home, flags):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "HIDDEN_PACKAGES": ""}
    command = here(["bash", "launch.sh", "--nproc-per-node=1"])
    first = start([*command, *f"--model gpt2 --data book.txt --epochs 1 {flags}".split()], env)
    first.until(lambda: netns.code_in(first.output))
    pcs = first, start(command, env | {"HOMETRAIN_JOIN": netns.code_in(first.output)})
    assert all("finished at step" in pc.succeed() for pc in pcs)

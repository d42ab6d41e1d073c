"""report.html: what it says, that text stays text, and how Chromium and the manual's server treat it."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from http.client import HTTPConnection
from pathlib import Path

import pytest
from harness import ROOT, summary

from config import Config
from run_files import page, plot
from run_files.page import Status
from running import identity

TRAINING, FINISHED = Status("training", 30, 120, 600.0), Status("finished", 120, 120, 0.0)
MARKUP = "</title></bdi><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">&amp;<!--"
UNPRINTABLE, SPELT_OUT = "\x00\x1b[2J\u202e\ud800", r"\x00\x1b[2J\u202e\ud800"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


class Parsed(HTMLParser):
    """A page's tags, the pieces of text that show at first, and those that are folded away."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.visible, self.folded, self.inside = [], [], [], set()
        self.html = path.read_text(encoding="utf-8")
        self.feed(self.html)
        self.text = " ".join(self.visible)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.inside.add(tag)

    def handle_endtag(self, tag):
        self.inside.discard(tag)

    def handle_data(self, data):
        if data.strip() and self.inside.isdisjoint({"style", "title", "svg"}):
            hidden = "details" in self.inside and "summary" not in self.inside
            (self.folded if hidden else self.visible).append(data.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    def after(self, heading):
        return self.visible[self.visible.index(heading) + 1 :]


def put(path, rows, tail=b""):
    path.write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode() + tail)


def sample(step, answer, prompt="Who?", number=0, expected=None):
    return {"step": step, "number": number, "prompt": prompt, "answer": answer, "expected": expected}


def written(folder, status=TRAINING, settings=None, warnings=(), sources=()):
    page.write(folder, status, settings or {}, warnings, sources)
    return Parsed(folder / "report.html")


def with_text_everywhere(folder, text, status=TRAINING):
    folder.mkdir(exist_ok=True)
    put(folder / "metrics.jsonl", [{"step": 10**6, "val_loss": 0.00123, "val_loss_source_1": 0.002, f"val_{text}": 1}])
    put(folder / "samples.jsonl", [sample(step, f"{text}{step}", text, expected=text) for step in range(3)])
    return written(folder, status, {"data": [text]}, [text], [text])


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (TRAINING, "Training at step 30 of 120 About 10 minutes left, until"),
        (Status("training", 1500, None, None), "Training at step 1,500 The time left is not known yet."),
        (Status("training", 1, 9, float("nan")), "The time left is not known yet."),
        (Status("training", 1, 2**52, 864e17), "days left."),
        (Status("paused", 30, 120, 600.0), "Paused at step 30 of 120 The same command, without --stop-after"),
        (Status("stopped", 30, 120, 600.0), "Stopped at step 30 of 120 The same command resumes it."),
        (Status("failed", 30, 120, 600.0), "Failed at step 30 of 120 The error is"),
        (FINISHED, "Finished at step 120 of 120 Written at"),
    ],
)
def test_the_state_is_told_and_only_training_refreshes(tmp_path, status, said):
    parsed = written(tmp_path, status)
    assert said in parsed.text
    assert parsed.all("progress") == ([{"value": str(status.step), "max": str(status.steps)}] if status.steps else [])
    assert any(meta.get("http-equiv") == "refresh" for meta in parsed.all("meta")) == (status.state == "training")


def test_it_says_when_it_was_written_and_when_the_run_will_end(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: time.mktime((2031, 3, 4, 23, 55, 0, 0, 0, -1)))
    text = written(tmp_path).text
    assert "Written at 2031-03-04 23:55" in text and "until 2031-03-05 00:05" in text


def test_the_curves_and_their_figures(tmp_path):
    rows = [{"step": step, "loss": loss} for step, loss in enumerate([4, 3, 2.5, None, float("nan")], 1)]
    for step, loss in ((0, 5.0), (2, 1.0), (4, 2.0)):
        rows.append({"step": step, "val_loss": loss, "val_loss_source_2": loss + 1, "val_reward_accuracy": step / 8})
    put(tmp_path / "metrics.jsonl", sorted(rows, key=lambda row: row["step"]))
    parsed = written(tmp_path, sources=["not held out", "books"])
    assert " ".join(parsed.after("Loss")).replace("\xa0", " ") == (
        "━ training 2.5000 step 3 ━ validation 2.0000 step 4 ┅ validation of books 3.0000 step 4 "
        "lowest validation 1.0000 step 2 reward accuracy 0.5000 step 4"
    )
    assert [len(line["points"].split()) for line in parsed.all("polyline")] == [3, 3, 3]
    legend = [span["style"].removeprefix("color: ") for span in parsed.all("span") if "style" in span]
    assert [line["stroke"] for line in parsed.all("polyline")] == legend


@pytest.mark.parametrize(
    ("points", "losses", "steps"),
    [
        ([(0, 3.47), (137, 1.12)], "1 1.5 2 2.5 3 3.5", "0 20 40 60 80 100 120"),
        ([(0, 0.693), (3, 0.651)], "0.65 0.66 0.67 0.68 0.69 0.7", "0 1 2 3"),
        ([(1, 10.9), (1_250_000, 0.2)], "0 2 4 6 8 10 12", "0 200k 400k 600k 800k 1M 1.2M"),
        ([(0, 2.0)], "2 2.002", "0 1"),
        ([], "0 1", "0 1"),
    ],
)
def test_the_axes_have_round_ticks_around_the_curve(points, losses, steps):
    svg = plot.draw([plot.Curve(points, "training", "blue")])
    assert re.findall(r'"end">(.*?)<', svg) == losses.split()
    assert re.findall(r'"middle">(.*?)<', svg) == ["step", *steps.split()]
    assert all(40 <= float(y) <= 310 for y in re.findall(r",([\d.]+)", svg))


def test_the_first_and_latest_answers_show_and_unchanged_ones_are_not_repeated(tmp_path):
    answers = ["noise", "noise", "a cat", "", "a cat", "Tama", "Tama"]
    put(tmp_path / "samples.jsonl", [sample(10 * n, answer, expected="I am Tama") for n, answer in enumerate(answers)])
    parsed = written(tmp_path)
    first, latest = ["steps 0 to 10", "noise"], ["steps 50 to 60", "Tama"]
    assert parsed.after("Answers") == ["Who?", *first, "3 answers in between", *latest, "expected", "I am Tama"]
    assert parsed.folded == ["step 20", "a cat", "step 30", "(blank)", "step 40", "a cat"]


def test_answers_follow_their_prompts_text_through_a_resume(tmp_path):
    before = [sample(0, "gone", "Dropped?", 0), sample(0, "same", "Kept?", 1), sample(10, "lost", "Kept?", 1)]
    put(tmp_path / "samples.jsonl", [*before, sample(10, "new", "Added?", 0), sample(10, "same", "Kept?", 1)])
    shown = " ".join(written(tmp_path).after("Answers"))
    assert shown == "Added? step 10 new Kept? steps 0 to 10 same Dropped? step 0 gone"


@pytest.mark.parametrize("tail", [b"", b'{"step": 9, "prompt": "\xe7\x8c', b'[]\n7\n{"step": "9", "loss": "x"}\n\0\0'])
def test_empty_and_damaged_files_cost_only_the_damaged_rows(tmp_path, tail):
    put(tmp_path / "metrics.jsonl", [], tail)
    put(tmp_path / "samples.jsonl", [], tail)
    assert written(tmp_path).after("Loss") == ["No loss has been measured yet."]
    put(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 3.25}], tail)
    put(tmp_path / "samples.jsonl", [sample(1, "whole"), sample(2, None), sample(3, "x", expected=3)], tail)
    parsed = written(tmp_path)
    assert "3.2500" in parsed.text and len(parsed.all("circle")) == 1
    assert parsed.after("Answers") == ["Who?", "step 1", "whole"]


def test_a_long_run_makes_a_small_page(tmp_path):
    rows = ({"step": step, "loss": 1 / step, "val_loss": 2 / step} for step in range(1, 30_001))
    put(tmp_path / "metrics.jsonl", rows)
    put(tmp_path / "samples.jsonl", [sample(step, f"{step} " + "word " * 100) for step in range(502)])
    parsed = written(tmp_path, warnings=["x" * 1_000_000])
    assert len(parsed.html) < 40_000
    assert "20 of the 500 answers in between" in parsed.visible and "(998,000 more characters)" in parsed.text
    assert [text for text in parsed.folded if text.startswith("step")] == [f"step {n}" for n in range(1, 501, 25)]


def test_warnings_and_chosen_settings_show_and_defaults_are_folded(tmp_path):
    cfg = Config(data=("a.txt", "b.txt"), lr=3e-4, min_lr=3e-4 / 10, compile=True)
    parsed = written(tmp_path, settings=identity.settings(cfg), warnings=["few rows", "slow link", "few rows"])
    assert parsed.after("Warnings")[:3] == ["few rows", "slow link", "Loss"]
    assert " ".join(parsed.after("Settings")[:-1]) == "--compile on --data a.txt b.txt --lr 0.0003 --min-lr 3e-05"
    folded = dict(zip(parsed.folded[::2], parsed.folded[1::2], strict=True))
    assert (folded["--betas"], folded["--lora"], folded["--lean"]) == ("0.9 0.95", "unset", "off")
    assert "as-typed" not in parsed.html and "unsplit" not in parsed.html


def test_text_stays_text_wherever_it_comes_from(tmp_path):
    plain = with_text_everywhere(tmp_path / "plain", "ねこ")
    marked = with_text_everywhere(tmp_path / "<i>ねこ\udcff", f"ねこ{MARKUP}{UNPRINTABLE}")
    assert [tag for tag, _ in marked.tags] == [tag for tag, _ in plain.tags]
    assert sum(f"ねこ{MARKUP}{SPELT_OUT}" in text for text in marked.visible + marked.folded) == 9
    assert marked.visible[0] == r"<i>ねこ\udcff" and "<i>" not in marked.html
    assert [item.get("lang") for item in plain.all("bdi")] == [None, *["ja"] * 9]


def test_a_reader_of_the_old_page_gets_all_of_it(tmp_path):
    old = written(tmp_path).html
    with open(tmp_path / "report.html", encoding="utf-8") as reader:
        assert "Finished" in written(tmp_path, FINISHED).text
        assert reader.read() == old
    assert os.listdir(tmp_path) == ["report.html"]


def test_a_users_own_page_is_left_alone(tmp_path, capsys):
    (tmp_path / "report.html").write_text("<p>Mine</p>")
    assert written(tmp_path).text == "Mine" and "rename it" in "".join(capsys.readouterr())


def test_wrong_answers_stand_beside_the_expected_and_a_new_score_leaves_the_rest_of_the_page(tmp_path):
    put(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 2.0}])
    before = written(tmp_path, FINISHED, {"lr": 0.5}, ["<section>"])
    wanted = json.dumps({MARKUP: 1, "b": 2})
    rows = [sample(9, answer, "Q", expected=wanted) for answer in (wanted, '{"b": 2}', *[MARKUP] * 300)]
    for data in ("old.jsonl", "\\1 new.jsonl"):
        put(tmp_path / "scored-answers.jsonl", [row | {"data": data} for row in rows], b'[]\n{"step": 9')
        page.update_scores(tmp_path, 9, {})
    after = Parsed(tmp_path / "report.html")
    assert re.sub("(?s)<section>.*</section>", "<section></section>", after.html) == before.html
    assert "old.jsonl" not in after.html and not after.all("script") and len(after.all("article")) == 200
    shown = after.after("\\1 new.jsonl")
    assert shown[:6] == [
        "exact matches",
        "0.3% (1 of 302)",
        "valid JSON",
        "0.7% (2 of 302)",
        f"field {MARKUP}",
        shown[1],
    ]
    assert shown[9:16] == ["Q", "wrong in", MARKUP, '{"b": 2}', "expected", wanted, "Q"]
    assert shown[16:18] == ["not valid JSON", MARKUP] and "190 more wrong answers, of 291" in shown


@pytest.mark.long
def test_a_run_rewrites_its_page_with_its_answers_and_warnings(pool, job, tmp_path):
    (tmp_path / "prompts.txt").write_text("<b>cat\ndog")
    flags = *job, "--max-steps 4 --eval-every 2 --prompts", tmp_path / "prompts.txt"
    out = pool(2).train(tmp_path / "out", *flags, "--stop-after 2")
    assert "Paused at step 2 of 4" in Parsed(out / "report.html").text
    (out / "metrics.jsonl").write_text("")
    parsed = Parsed(pool(2).train(out, *flags) / "report.html")
    assert "Finished at step 4 of 4" in parsed.text and "metrics.jsonl is damaged" in parsed.text
    assert parsed.after("Answers")[0] == "<b>cat" and f"{summary(out)['val_loss']:.4f}" in parsed.text


@pytest.fixture
def served(tmp_path):
    """The manual's own commands, on loopback. Gives the run's folder and the port."""
    folder, home = tmp_path / "runs" / "chat", tmp_path / "home"
    folder.mkdir(parents=True)
    (commands,) = re.findall(r"```bash\n(mkdir .*?)```", (ROOT / "docs" / "learning.md").read_text(), re.DOTALL)
    commands, replaced = re.subn(r"-b [\d.]+ 8000", "-b 127.0.0.1 0", commands)
    assert replaced == 1  # or the test would listen on the network
    env = {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTHONUNBUFFERED": "1"}
    options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["bash", "-ec", commands], **options) as server:
        try:
            yield folder, int(re.search(rb"port (\d+)", server.stdout.readline())[1])
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def get(port, path, headers=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("GET", path, headers=headers or {})
    with connection.getresponse() as reply:
        return reply.status, reply.read().decode(), reply.getheader("Last-Modified")


def test_the_manuals_server_follows_the_page_and_shows_nothing_else(served):
    folder, port = served
    put(folder / "metrics.jsonl", [{"step": 1, "loss": 2.0}])
    assert "metrics" not in get(port, "/")[1]
    training = written(folder).html
    status, body, dated = get(port, "/")
    assert (status, body) == (200, training)
    finished = written(folder, FINISHED).html  # nearly always within the same second
    assert get(port, "/", {"If-Modified-Since": dated})[:2] == (200, finished)
    for path in ("/metrics.jsonl", "/index.html/../metrics.jsonl", "/../../runs/chat/metrics.jsonl", "/runs/chat/"):
        assert get(port, path)[0] == 404


class Tab:
    """Chromium's DevTools protocol over two pipes, which spares the tests a library."""

    def __init__(self, process):
        self.process, self.numbers, self.session = process, itertools.count(1), {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Emulation.setDeviceMetricsOverride", width=320, height=640, deviceScaleFactor=2, mobile=True)

    def call(self, method, **params):
        number = next(self.numbers)
        self.process.stdin.write(json.dumps({"id": number, "method": method, "params": params} | self.session).encode())
        self.process.stdin.write(b"\0")
        self.process.stdin.flush()
        while (reply := self.read()).get("id") != number:
            pass
        return reply.get("result", reply)

    def read(self):
        message = b""
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "the browser has ended"
            message += byte
        return json.loads(message)

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True).get("result", {}).get("value")

    def wait_for(self, title):
        deadline = time.monotonic() + 30
        while title not in (self.value("document.readyState == 'complete' ? document.title : ''") or ""):
            assert time.monotonic() < deadline, self.value("document.title")
            time.sleep(0.05)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not BROWSER:
        pytest.skip("Chromium is not installed")
    flags = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --no-proxy-server"
    flags += " --disable-background-networking --disable-component-update --disable-sync"
    flags += " --no-sandbox" * (os.geteuid() == 0)  # it refuses to start as root otherwise
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]
    command.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    on_3_and_4 = ["bash", "-c", 'exec "$@" 3<&0 4>&1 >&2', "-", *command]
    with subprocess.Popen(on_3_and_4, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


def test_in_chromium_any_text_fits_a_phone_and_stays_text(browser, tmp_path):
    text = f"吾輩は猫である。{MARKUP} שלום {'W' * 300}"
    with_text_everywhere(tmp_path / ("W" * 100), text + UNPRINTABLE, FINISHED)
    tab = Tab(browser)
    tab.call("Page.navigate", url=(tmp_path / ("W" * 100) / "report.html").as_uri())
    tab.wait_for("Finished")
    assert tab.value("document.body.innerText").count(text + SPELT_OUT) == 8
    tab.value("document.querySelector('summary').click()")
    assert tab.value("document.body.innerText").count(text + SPELT_OUT) == 9
    assert tab.value("document.querySelectorAll('script, img, [src], [href]').length") == 0
    assert tab.value("[innerWidth, document.documentElement.scrollWidth]") == [320, 320]
    assert tab.value("[...document.querySelectorAll('.text')].every(e => e.scrollWidth <= e.clientWidth)")
    labels = tab.value("[...document.querySelectorAll('svg text')].map(e => e.getBoundingClientRect().toJSON())")
    assert len(labels) >= 10 and all(box["left"] >= 0 and box["right"] <= 320 and box["height"] >= 10 for box in labels)


def test_in_chromium_the_page_refreshes_itself_until_the_run_ends(browser, served, monkeypatch):
    folder, port = served
    monkeypatch.setattr(page, "_REFRESH_SECONDS", 1)
    written(folder)
    tab = Tab(browser)
    tab.call("Page.navigate", url=f"http://127.0.0.1:{port}/")
    tab.wait_for("Training at step 30")
    written(folder, FINISHED)
    tab.wait_for("Finished at step 120")
    tab.value("window.stayed = true")
    time.sleep(1.5)
    assert tab.value("window.stayed")

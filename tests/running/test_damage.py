"""Whichever stored file is flipped, cut or deleted, the result is the unbroken run's, or one error that names it."""

import ctypes
import json
import os
import random
import shutil
import stat
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import tiny
from faults import DAMAGES, damage, files
from harness import Refused, as_generate_loads, history_and_data, metrics, summary, words
from test_best import scripted
from test_resume import contents, flip

import compare
import config
import to_gguf
from errors import UserError
from run_files import exports
from system import checksums, storage
from techniques import ledger
from tokenizing import cache

EVERY_DAMAGE = os.environ.get("HOMETRAIN_EVERY_DAMAGE")  # a seed: all three kinds for each file, which takes minutes
SPEEDS = ("tokens_per_s", "wait_share", "peak_memory_mb", "reserved_memory_mb", "planned_memory_mb", "sha256")


def in_its_home(ranks, flags, home):
    with mock.patch.dict(os.environ, HOMETRAIN_CACHE=f"{home}/cache"):
        scripted(ranks, [*flags, "--out", f"{home}/run"], [9, 5, 7, 8, 8])


class WorkerState:
    """A run and its cache, which can be put back as they were."""

    def __init__(self, pool, folder, *flags):
        self.pool, self.folder, self.flags, self.out = pool, folder / "home", flags, folder / "home" / "run"

    def train(self, *more):
        self.pool(1).call(in_its_home, words(*self.flags, *more), self.folder)
        return self.pool(1).output

    def keep(self):
        self.kept = shutil.copytree(self.folder, self.folder.with_name("kept"), dirs_exist_ok=True)

    def put_back(self):
        shutil.rmtree(self.folder)
        shutil.copytree(self.kept, self.folder)

    def result(self):
        exports = files(*(self.out / name for name in ("model", "adapter", "best", "best-adapter")))
        ours = {path: path.read_bytes() for path in exports if path.name[0] != "." and path.suffix != ".old"}
        rows = [{k: v for k, v in row.items() if k not in SPEEDS} for row in metrics(self.out, "step")]
        facts = {key: value for key, value in summary(self.out).items() if key not in SPEEDS}
        return ours, rows, facts, (self.out / "loss.svg").read_text()


@pytest.fixture
def home(pool, model, tmp_path):
    """Step 1 of 4 is the best, so every kind of folder is there."""
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in tiny.chats(2)))
    (tmp_path / "val.jsonl").write_text(json.dumps(tiny.chats(1, seed=1)[0]))
    data = ("--data", tmp_path / "chats.jsonl", "--val-data", tmp_path / "val.jsonl", "--seq-len 48 --device cpu")
    steps = "--max-steps 4 --eval-every 1 --save-every 1 --warmup-steps 0 --micro-batch-size 2"
    return WorkerState(pool, tmp_path, "--model", model("gpt2", n_layer=1), *data, steps)


def damaged_in_turn(home, paths, seed):
    rng = random.Random(f"{seed}{EVERY_DAMAGE}")
    for path in paths:
        for how in DAMAGES if EVERY_DAMAGE else [rng.choice(DAMAGES)]:
            home.put_back()
            damage(path, how, rng)
            yield path, how


def assert_names(error, path):
    assert path.name in str(error) and path.parent.name in str(error) and "\n" not in str(error), (path, error)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["paused", "finished", *["killed", "lora"] * bool(EVERY_DAMAGE)])
@pytest.mark.long
def test_each_file_of_a_run_and_of_the_cache(home, state):
    home.flags += ("--lora 2",) * (state == "lora")
    home.train("--stop-after 3" if state in ("paused", "killed") else "")
    assert (home.out / "best").exists() and (home.out / ".best").exists()
    for name in ("best", "model") if state == "killed" else ():
        shutil.rmtree(home.out / name)
    home.keep()
    paths = files(home.folder)
    if not EVERY_DAMAGE:  # each once: what a finished run would not write again, or what a paused one goes on from
        results = ("model", "best", "summary.json")
        paths = [path for path in paths if (path.relative_to(home.folder).parts[1] in results) == (state == "finished")]
    home.train()
    unbroken, refused = home.result(), []
    for path, how in damaged_in_turn(home, paths, state):
        try:
            home.train()
        except Refused as error:
            assert_names(error, path)
            refused.append(path.parent.parent.name)
        else:
            assert home.result() == unbroken, (path, how)
    assert set(refused) == ({".best"} if state == "killed" else set())  # of all else there is a second copy


@pytest.mark.long
def test_the_reported_cases_are_mended_and_named(home):
    home.train("--stop-after 3")
    home.keep()
    home.train()
    unbroken = home.result()
    home.put_back()
    ids = max(home.folder.glob("cache/*/ids.bin"), key=os.path.getsize)
    ids.write_bytes(bytes(ids.stat().st_size))
    for name, old, new in [
        ("checkpoints/step-3/state.json", '"format": 1', '"format": 3'),
        ("metrics.jsonl", '"step": 1, "loss"', '"stdp": 1, "loss"'),
        ("summary.json", '"steps": 3', '"steps": 7'),
        (next(home.out.glob(".bases/*/.source.json")), '"revision"', '"revisiom"'),
    ]:
        assert old in (text := (home.out / name).read_text())
        (home.out / name).write_text(text.replace(old, new))
    said = home.train()
    for part in ("ids.bin fails", "state.json fails", "from step 2", "metrics.jsonl is damaged", "summary.json is dam"):
        assert part in said
    assert home.result() == unbroken

    (home.out / "model" / "model.safetensors").unlink()
    for name in ("model", "best"):
        (home.out / name / "generation_config.json").write_text('{"my": "edit"}')
    assert "model.safetensors is missing" in home.train() and home.result() == unbroken
    assert [path.read_text() for path in home.out.glob("*/generation_config.json.old")] == 2 * ['{"my": "edit"}']


def test_those_who_read_a_model_check_it_first(home, capsys):
    home.train()
    home.keep()
    for path, how in damaged_in_turn(home, files(home.out / "best"), "readers"):
        try:
            exports.check(home.out / "best")
        except UserError as error:
            assert_names(error, path)
        else:  # a setting may have been edited on purpose, and the hidden files are not loaded
            assert path.name[0] == "." or (path.name in capsys.readouterr().out and storage.is_editable(path.name)), how
    home.put_back()
    flip(home.out / "model" / "model.safetensors")
    for read in (
        lambda: as_generate_loads(home.out),
        lambda: to_gguf.main([str(home.out)]),
        lambda: home.pool(1).train(home.folder / "next", *home.flags, "--model", home.out / "model"),
    ):
        with pytest.raises((UserError, Refused), match="model, model.safetensors fails its checksum"):
            read()


@pytest.mark.long
def test_compare_shows_the_same_or_names_the_file(home):
    home.train()
    home.train("--eval-only --data", home.folder.parent / "val.jsonl")
    home.keep()
    whole, rng = compare.read(str(home.out)), random.Random(0)
    assert any("bits/byte" in title for title in whole[0].numbers)
    for name in ("summary.json", "metrics.jsonl", "scores.jsonl", "checkpoints/step-4/state.json"):
        content = (path := home.out / name).read_bytes()
        for how in 40 * ["flip"] + 5 * ["cut"]:
            damage(path, how, rng)
            try:
                assert compare.read(str(home.out)) == whole
            except UserError as error:
                assert_names(error, path)
            path.write_bytes(content)


@pytest.mark.long
def test_a_damaged_row_of_the_releases_log_is_left_out(pool, tmp_path):
    from test_release import STORED, TEXT

    out = shutil.copytree(STORED / "text" / "run", tmp_path / "run")
    (out / "metrics.jsonl").write_text((out / "metrics.jsonl").read_text().replace('"step": 2', '"stdp": 2'))
    pool(1).train(out, *TEXT, "--stop-after 4")
    assert [row["step"] for row in metrics(out)] == [1, 3, 4] and "metrics.jsonl, line 3" in pool(1).output


@pytest.mark.long
def test_a_model_that_the_release_wrote_is_left_alone_until_a_file_is_missing(home):
    home.train()
    (home.out / "model" / storage.SUMS).unlink()
    before = contents(home.out)
    assert "warning" not in home.train() and contents(home.out) == before
    (home.out / "model" / "model.safetensors").unlink()
    home.train()
    del before[home.out / "report.html"]  # it says when it was written
    assert before.items() <= contents(home.out).items()


def test_tokens_that_the_release_cached_outlast_a_change_in_how_they_are_made(tmp_path, monkeypatch):
    monkeypatch.setenv("HOMETRAIN_CACHE", str(tmp_path))

    def build(folder, ids=b"new!"):
        (folder / "ids.bin").write_bytes(ids)
        (folder / "info.json").write_text(json.dumps({"chat": False, "digest": checksums.sha256(folder / "ids.bin")}))

    for found, kept in ((b"old!", b"old!"), (b"\0\0\0\0", b"new!")):
        folder = cache.entry([found.hex()], lambda aside: build(aside, b"old!"))
        (folder / cache.SUMS).unlink()
        (folder / "sizes").write_text(cache.sizes(folder))
        (folder / "ids.bin").write_bytes(found)
        (killed := tmp_path / f".{'a' * 32}.partial").mkdir()
        assert (cache.entry([found.hex()], build) / "ids.bin").read_bytes() == kept
        assert cache.is_whole(folder) and not killed.exists()


@contextmanager
def bound_by_modes():
    """Root may write anywhere, unless it lays that right aside."""
    libc, header, rights = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, rights) == 0
    assert libc.capset(header, (ctypes.c_uint32 * 6)(rights[0] & ~2, *rights[1:])) == 0
    try:
        yield
    finally:
        assert libc.capset(header, rights) == 0


def as_a_user(ranks, *arguments):
    with bound_by_modes():
        in_its_home(ranks, *arguments)


@pytest.mark.long
def test_a_folder_that_cannot_be_written_is_found_before_any_step(home):
    home.train("--stop-after 2")
    before = contents(home.out)
    for name in ("checkpoints", "checkpoints/step-1", ".best", "model", ""):
        (home.out / name).chmod(0o555)
        with pytest.raises(Refused, match=f"cannot write in {home.out / name} .Permission denied"):
            home.pool(1).call(as_a_user, words(*home.flags), home.folder)
        (home.out / name).chmod(0o755)
    assert contents(home.out) == before


def opened(folder, step=3, anew=False):
    cfg = config.parse(words("--data x --noise-multiplier 2.92 --batch-size 10 --max-steps 3 --out", folder))
    return ledger.Ledger(cfg, 250, "d", step, anew)


FORMAT_1 = '{"format": 1, "history": [[0.92, 0.04, 3]], "data": "d", "documents": 250}\n'


@pytest.fixture
def quick_accountant(monkeypatch):
    monkeypatch.setattr(ledger, "epsilon", lambda history, _: sum(steps / noise for noise, _, steps in history))


def test_a_ledger_of_format_1_gets_a_checksum_and_then_no_bit_of_it_can_change(tmp_path, quick_accountant):
    (path := tmp_path / "privacy.json").write_text(FORMAT_1)
    opened(tmp_path).enter(1)
    whole, history = path.read_bytes(), ((0.92, 0.04, 3), (2.92, 0.04, 1))
    assert json.loads(whole)["format"] == 2 and history_and_data(path) == (history, "d")
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << bit]) + whole[i + 1 :] for i in range(len(whole)) for bit in range(8)]
    for content in [*flipped, *(whole[:end] for end in range(len(whole) - 1))]:
        path.write_bytes(content)
        with pytest.raises(UserError, match="privacy.json is damaged"):
            history_and_data(path)


def test_a_ledger_of_format_1_is_held_against_what_its_run_reported(tmp_path, quick_accountant):
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 3, "epsilon": 3 / 0.92, "delta": 1e-5}) + "\n")
    (tmp_path / "privacy.json").write_text(FORMAT_1)
    assert opened(tmp_path).facts()["epsilon"] == 3 / 0.92
    (tmp_path / "privacy.json").write_text(FORMAT_1.replace("0.92", "2.92"))
    with pytest.raises(UserError, match="privacy.json is damaged or old: it comes to epsilon 1.027.* 3.261"):
        opened(tmp_path)


def test_deleting_an_earlier_ledger_forgets_nothing(tmp_path, quick_accountant):
    (tmp_path / "privacy-earlier-1.json").write_text(FORMAT_1)
    opened(tmp_path, 0).enter(3)
    (tmp_path / "privacy-earlier-1.json").unlink()
    for again in (opened(tmp_path), opened(tmp_path, 0, anew=True)):
        assert again.facts()["epsilon_with_earlier_runs"] == 3 / 0.92 + 3 / 2.92


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_an_endless_private_run_gets_a_looser_bound_and_not_all_the_memory():
    accountants = pytest.importorskip("opacus.accountants")
    rough = accountants.RDPAccountant()
    rough.history = [(2.0, 0.03, 10**12)]
    assert ledger.epsilon(tuple(rough.history), 1e-5) == rough.get_epsilon(1e-5)


def open_to_others(folder):
    return {path for path in folder.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077 and path.suffix != ".lock"}


def test_what_is_private_is_its_owners_alone_and_no_warning_repeats(home, chats, tmp_path, monkeypatch):
    pytest.importorskip("opacus")
    home.flags += ("--data", chats, "--seq-len 128 --lora 2 --noise-multiplier 9")
    home.flags += ("--batch-size 3 --micro-batch-size 1 --max-steps 2",)
    home.pool(1).call(strict_about_warnings, words(*home.flags, "--stop-after 1 --eval-every 9"), home.folder)
    assert open_to_others(home.folder) <= {home.out, home.out / ".lock"}
    for path in {*home.folder.rglob("*")} - {*home.folder.glob("cache/bases"), *home.folder.glob("cache/bases/*")}:
        path.chmod(0o755)  # as the release left them, which wrote no notes of bases
    home.train("--eval-only")
    public = {".lock", "run.json", "model", "adapter", ".bases"}
    (base,) = home.out.glob(".bases/*/model.safetensors")
    assert base in open_to_others(home.out)  # it is a link, so closing it would close the user's own model
    assert {path.relative_to(home.out).parts[0] for path in open_to_others(home.out)} <= public
    assert not open_to_others(home.folder / "cache") and list(home.folder.glob("cache/*/ids.bin"))
    monkeypatch.setattr("sys.argv", words("compare.py", home.out, "--out", tmp_path / "plot.svg"))
    compare.main()
    assert stat.S_IMODE((tmp_path / "plot.svg").stat().st_mode) == 0o600


def strict_about_warnings(ranks, *arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Full backward hook")
        in_its_home(ranks, *arguments)

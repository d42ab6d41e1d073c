"""No byte of what people upload names a person, a data file or a local path, whichever kind of run wrote it."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
import tiny
from harness import CASES, ROOT, words
from test_best import scripted
from test_chains import in_folder
from test_generate import talk  # noqa: F401
from test_rounds import as_pcs

import to_gguf
from errors import UserError
from run_files import base_files

peft, gguf = map(pytest.importorskip, ("peft", "gguf"))
pytestmark = pytest.mark.slow
PLANTED = re.compile(rb"(?i)zorana|quixley|pytest-|/home/")  # the second is in every path, as the third is
DATA, BASE = "Chat with Zorana.jsonl", "quixley-base"
SHAPE = "--seq-len 128 --lr 1e-2 --max-steps 2 --device cpu"
UPLOADED = ("model", "adapter", "best", "best-adapter", "gguf")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def home(model, chats, tmp_path, monkeypatch):
    """Its base is as other trainers leave one, with paths in its settings and the data's name in its card."""
    base = shutil.copytree(model("llama"), tmp_path / "quixley" / BASE)
    edit(base / "config.json", _name_or_path=str(base), extra={"_name_or_path": "quixley/x", "corpus": "~/zorana"})
    edit(base / "tokenizer_config.json", name_or_path=str(base), special_tokens_map_file="quixley/map.json")
    edit(base / "generation_config.json", cache_dir="C:\\Users\\Zorana")
    (base / "preprocessor_config.json").write_text(json.dumps({"size": 3, "image_token": "/a/b", "at": str(base)}))
    (base / "README.md").write_text("---\nlicense: mit\ndatasets: [zorana.csv]\n---\nTuned on Zorana's diary.")
    shutil.copy(chats, base.with_name(DATA))
    monkeypatch.chdir(base.parent)
    return base.parent


def assert_clean(run, *expected):
    assert {name for name in UPLOADED if (run / name).is_dir()} >= set(expected)
    for path in (path for name in UPLOADED for path in (run / name).rglob("*")):
        content = os.readlink(path).encode() if path.is_symlink() else path.read_bytes() if path.is_file() else b""
        assert not PLANTED.search(bytes(path.relative_to(run)) + content), path


def with_a_best_step(ranks, folder, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        scripted(ranks, flags, [9, 5, 7])


def test_a_lora_run_in_the_default_folder(pool, home):
    flags = words("--model", home / BASE, "--data", home / DATA, SHAPE, "--lora 2 --eval-every 1")
    pool(1).call(with_a_best_step, home, flags)
    (run,) = Path("runs").iterdir()
    assert PLANTED.search(os.fsencode(run.name))
    Path("zorana.gguf").touch()
    for more in ([run], [run / "best"], [run, "--adapter --base zorana.gguf"]):
        to_gguf.main(words(*more, "--skip-check"))
    assert_clean(run, *UPLOADED)
    start = (run / "gguf/adapter/Modelfile").read_text().split()[1]
    assert (run / "gguf/adapter" / start).samefile("zorana.gguf")
    assert json.loads((run / "model/preprocessor_config.json").read_text()) == {"size": 3, "image_token": "/a/b"}
    assert "license: mit" in (run / "model/README.md").read_text()


KINDS = {
    "every weight": f"--model {BASE}",
    "a teacher": f"--model {BASE} --teacher {BASE}",
    "from scratch": f"--model {BASE} --from-scratch --tokenizer {BASE} --chat-template zorana.jinja",
    "private": f"--model {BASE} --lora 2 --noise-multiplier 1",
    "federated": f"--model {BASE} --lora 2 --federated --local-steps 1",
    "a speaker": f"--model {BASE} --data log.txt --speaker Zorana --val-fraction 0",
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long(but_every=5)
def test_every_kind_of_run_and_a_run_on_it(pool, home, kind):
    if kind == "private":
        pytest.importorskip("opacus")
    shutil.copy(CASES / "templates" / "chatml.jinja", "zorana.jinja")
    lines = (f"1/2/24, 10:{n:02} - {['Bo', 'Zorana'][n % 2]}: {tiny.text(1, n)}" for n in range(20))
    Path("log.txt").write_text("".join(lines))
    pool(1).call(in_folder, home, words("--data", home / DATA, SHAPE, KINDS[kind], "--out zorana"))
    start = "zorana/adapter" if "--lora" in KINDS[kind] else "zorana/model --lora 2"
    pool(1).call(in_folder, home, words("--data", home / DATA, SHAPE, "--out next --model", start))
    for run in (Path("zorana"), Path("next")):
        to_gguf.main(words(run, "--skip-check"))
        assert_clean(run, "model", "gguf")
    assert Path("next/gguf/next-q8_0.gguf").exists()  # a name that tells nothing is kept


@pytest.mark.long
def test_a_run_on_an_export_of_the_last_release_repeats_none_of_its_names(pool, home):
    parent = shutil.copytree(ROOT / "tests/release3/parent/run", home / "zorana")
    assert "text.txt" in (parent / "model/README.md").read_text()
    pool(1).call(in_folder, home, words("--data", home / DATA, SHAPE, "--model zorana/model --lora 2 --out next"))
    assert_clean(Path("next"), "model", "adapter")
    assert not [file for file in Path("next").glob("[am]*/*") if b"text.txt" in file.read_bytes()]


def test_the_local_base_is_found_by_hometrain_and_by_peft(pool, home, talk, tmp_path, monkeypatch):  # noqa: F811
    pool(1).call(in_folder, home, words("--model", BASE, "--data", home / DATA, SHAPE, "--lora 2 --out run"))
    said, copy = talk("run/adapter").out, shutil.copytree("run/adapter", tmp_path / "copy")
    assert "fit" in (pool(1).call(in_folder, tmp_path, words("--model copy --cards 24")) and pool(1).output)
    monkeypatch.chdir("run")
    assert peft.AutoPeftModelForCausalLM.from_pretrained("adapter").peft_config["default"].r == 2
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(home / "run")
    assert talk("copy").out == said
    monkeypatch.setenv("HOMETRAIN_CACHE", str(tmp_path / "another PC"))
    with pytest.raises(UserError, match="made from a local model, which is missing; .* --base-model"):
        talk("copy")
    assert talk(f"{copy} --base-model {home / BASE}").out == said


def test_the_card_of_a_base_on_the_hub_is_kept_down_a_chain(tmp_path, monkeypatch):
    snapshot = tmp_path / "hub/models--someone--tiny/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "README.md").write_text("Its terms.")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    chain = [{"name": "mine", "revision": None}, {"name": "someone/tiny", "revision": snapshot.name}]
    base_files.add_published_card(chain, tmp_path)
    assert (tmp_path / "README-base.md").read_text() == "Its terms."


def open_to_others(folder):
    """What another user can reach in it."""
    if not stat.S_IMODE(folder.stat().st_mode) & 0o077:
        return set()
    return {folder.name} if folder.is_file() else set().union(*map(open_to_others, folder.iterdir()))


def in_its_own_cache(ranks, flags, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOMETRAIN_CACHE", f"{folder}/cache")
        in_folder(ranks, folder, flags)


@pytest.mark.parametrize("there", [None, [], ["notes.txt"]])
def test_no_other_user_can_read_a_run_or_its_tokens(pool, job, tmp_path, there):
    for name in ("cache", "out") if there is not None else ():
        (tmp_path / name).mkdir(0o755)
    for name in there or ():
        (tmp_path / "out" / name).write_text("mine")
    pool(1).call(in_its_own_cache, words(*job, "--lora 2 --max-steps 1 --out out"), tmp_path)
    assert (tmp_path / "out/samples.jsonl").exists() and list(tmp_path.glob("cache/*/ids.bin"))
    assert open_to_others(tmp_path / "out") - {".lock"} == set(there or ())
    assert not [name for name in open_to_others(tmp_path / "cache") if not name.endswith(".lock")]


def test_nor_what_another_pc_keeps_of_it(pool, job, tmp_path):
    pool(2).call(as_pcs, words(*job, "--local-steps 1 --max-steps 1"), tmp_path)
    assert list(tmp_path.glob("pc1/checkpoints/worker-*")) and not open_to_others(tmp_path / "pc1")

"""A run that stands on another: it uses the very weights that it was made from, or says which are missing."""

import errno
import json
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from harness import ROOT, TRAIN, Refused, assert_identical, checkpoints, column, python, summary, weights, words
from safetensors.torch import load_file, save
from test_generate import talk  # noqa: F401
from test_rounds import as_pcs

import compare
import config
import to_gguf
import train_ddp
from errors import UserError
from run_files import base_files
from system import checksums

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow
SHAPE = "--seq-len 32 --lr 1e-2 --samples 0 --device cpu"


def in_folder(ranks, folder, flags, meanwhile=()):
    """A run in that working folder. `meanwhile` is a function of this file and its path, to call after step 1."""

    def after_step(outcome):
        if meanwhile and outcome.step == 1:
            globals()[meanwhile[0]](Path(meanwhile[1]))
        return outcome

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_ddp.train(config.parse(flags), ranks, replace(train_ddp.PLAIN_DDP, after_step=after_step))


@pytest.fixture(scope="module")
def made(pool, model, text, tmp_path_factory):
    """s1 has tuned every weight of base, and s2 is an adapter on s1/model."""
    folder = tmp_path_factory.mktemp("chain")
    shutil.copytree(model("llama"), folder / "base")
    (folder / "base" / "LICENSE").write_text("Do as you like.")
    shutil.copy(text, folder / "text.txt")
    for flags in ("--model base --out s1", "--model s1/model --lora 4 --out s2"):
        pool(1).call(in_folder, folder, words(flags, SHAPE, "--data text.txt --max-steps 2"))
    return folder


@pytest.fixture
def run(made, pool, tmp_path, monkeypatch):
    """Gives a command in a copy of that chain, and returns what it printed."""
    elsewhere = made.rename(tmp_path / "original")  # the recorded paths lead there
    subprocess.run(["cp", "-a", elsewhere, made], check=True)  # which keeps hard links
    monkeypatch.chdir(made)

    def command(*flags, meanwhile=(), folder=made):
        pool(1).call(in_folder, folder, words(*flags), meanwhile)
        return pool(1).output

    yield command
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(made, ignore_errors=True)
    elsewhere.rename(made)


def shrink(folder):
    """Other weights of the same shapes, written in place, so that every link to the file has them too.

    Without its checksums, the folder passes for one that a user has edited.
    """
    file = folder / "model.safetensors"
    file.write_bytes(save({name: tensor * 0.5 for name, tensor in load_file(file).items()}, {"format": "pt"}))
    (folder / ".sha256sums").unlink(missing_ok=True)


def move(folder):
    folder.rename(folder.with_name("moved"))


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def score(run, *flags, **options):
    output = run("--eval-only --samples 0 --seq-len 32 --val-data", Path("text.txt").absolute(), *flags, **options)
    return re.findall(r"loss (\d\S+)", output)[-1]


def convert(*flags):
    pytest.importorskip("gguf")
    to_gguf.main(words(*flags))


ON_S1 = f"--model s1/model --lora 4 --data text.txt {SHAPE} --max-steps 2"


@pytest.mark.long
def test_an_adapter_is_not_merged_into_a_base_that_changed_while_it_trained(run):
    shutil.copytree("s1/model", "original")
    with pytest.raises(Refused, match="s1/model has changed since s3 was made from it.*--base-model"):
        run(ON_S1, "--out s3", meanwhile=("shrink", "s1/model"))
    assert not Path("s3/model").exists() and checkpoints(Path("s3")) == [2]
    run("--resume s3 --base-model original")
    assert_identical(Path("s3"), Path("s2"))


def test_no_command_uses_a_changed_base(run, talk):  # noqa: F811
    shrink(Path("s1/model"))
    changed = "s1/model has changed since"
    for flags in (
        "--model s2/adapter --eval-only --data text.txt",
        "--model s2/adapter --data text.txt",
        "--resume s2",
    ):
        with pytest.raises(Refused, match=changed):
            run(flags, "--max-steps 3")
    for use in (partial(talk, "s2/adapter"), partial(talk, "s2/checkpoints/step-2")):
        with pytest.raises(UserError, match=changed):
            use()
    with pytest.raises(UserError, match=changed):
        convert("s2 --adapter")


@pytest.mark.parametrize("change", ["--max-steps 4", "--overwrite --seed 1"])
@pytest.mark.long(but_every=2)
def test_an_adapter_keeps_its_base_when_that_run_goes_on(run, talk, change):  # noqa: F811
    before, loss, said = weights(Path("s1")), score(run, "--model s2/adapter"), talk("s2/adapter").out
    child = files_in("s2")
    run("--resume s1", change)
    assert files_in("s2") == child and not Path("s1/superseded").exists()
    assert not torch.equal(weights(Path("s1"))["model.norm.weight"], before["model.norm.weight"])
    assert score(run, "--model s2/adapter") == loss and talk("s2/adapter").out == said
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("s2")
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").get_base_model()
    assert torch.equal(theirs.model.norm.weight, before["model.norm.weight"])
    assert "warning" not in run("@s2/flags.txt --out again") + run("--resume s2")
    assert_identical(Path("again"), Path("s2"))


def test_a_run_links_its_bases_weights_outside_its_exports_and_writes_nothing_in_the_base(run):
    parent = files_in("s1")
    run(ON_S1, "--out s3")
    (held,) = Path("s3/.bases").iterdir()
    assert files_in("s1") == parent and (held / "model.safetensors").samefile("s1/model/model.safetensors")
    assert all(file.stat().st_nlink == 1 and not file.is_symlink() for file in Path("s3").glob("[am]*/*"))
    Path("s1/model/config.json").write_text("{}")  # in place, as an editor may
    assert f"in {held}" in run("--resume s3 --max-steps 3")
    assert f"in {held}" in run(ON_S1, "--max-steps 4 --out s3") and summary(Path("s3"))["steps"] == 4
    run("--model base --data text.txt --max-steps 1 --out s3 --overwrite", SHAPE)
    (new,) = set(Path("s3/.bases").iterdir()) - {held}
    assert (new / "model.safetensors").samefile("base/model.safetensors") and (held / "model.safetensors").exists()


@pytest.mark.long
def test_a_dry_run_plans_for_the_linked_base_once_the_original_is_replaced(run):
    assert ".bases" not in run("--resume s2 --dry-run")
    run("--resume s1 --max-steps 3")
    assert "s1/model as the run began from it, in s2/.bases/" in run("--resume s2 --dry-run")


def without_hard_links(ranks, folder, flags):
    with mock.patch.object(os, "link", side_effect=OSError(errno.EXDEV, "Invalid cross-device link")):
        in_folder(ranks, folder, flags)


@pytest.mark.long
def test_where_links_are_impossible_only_another_runs_export_is_copied(run, pool, made):
    for flags in ("--out s3", "--model base --out s4"):
        pool(1).call(without_hard_links, made, words(ON_S1, flags))
    assert not Path("s4/.bases").exists()
    loss = score(run, "--model s3/adapter")
    shutil.rmtree("s1")
    assert score(run, "--model s3/adapter") == loss


@pytest.mark.long
def test_each_pc_links_its_own_copy_of_the_parent(run, pool, made):
    flags = words(ON_S1.replace("s1/model", str(made / "s1/model")), "--data", made / "text.txt", "--max-steps 3")
    pool(2).call(as_pcs, [*flags, "--stop-after", "1"], made / "pcs")
    run("--resume s1 --max-steps 4")
    pool(2).call(as_pcs, flags, made / "pcs")
    assert "finished at step 3" in pool(2).output and len(list(made.glob("pcs/pc[01]/.bases/*/model.safetensors"))) == 2


def test_linking_does_not_make_the_weights_be_read_again(tmp_path, monkeypatch):
    (file := tmp_path / "weights").write_text("numbers")
    monkeypatch.setattr(checksums, "_COARSEST_TIME", -1)
    digest = checksums.remembered_sha256(file)
    with mock.patch.object(checksums, "sha256", return_value="read again"):
        checksums.link(file, tmp_path / "link")
        assert checksums.remembered_sha256(file) == checksums.remembered_sha256(tmp_path / "link") == digest
        file.write_text("other numbers")
        assert checksums.remembered_sha256(tmp_path / "link") == "read again"


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.long
def test_a_run_of_the_third_release_that_has_left_a_note_in_its_parent_keeps_its_base(run, tmp_path, edited):
    """Its fixtures were made after the parent had gone on, so this puts the parent's model and the note back."""
    for name in ("release2", "release3"):
        shutil.copytree(ROOT / "tests" / name, tmp_path / name)
    parent, child = (tmp_path / "release3" / name / "run" for name in ("parent", "child"))
    (kept,) = parent.glob("superseded/*")
    before = (kept / "model.safetensors").read_bytes()
    shutil.rmtree(parent / "model")
    kept.rename(parent / "model")
    (notes := parent / ".dependents" / kept.name).mkdir(parents=True)
    (notes / "0123456789abcdef").write_text(str(child))
    if edited:
        file = parent / "model" / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": 999}))
    assert f"is now in {kept}, for {child}" in run("--max-steps 5 --resume", parent)
    assert (kept / "model.safetensors").read_bytes() == before != (parent / "model/model.safetensors").read_bytes()
    assert edited or "finished at step 8" in run("--resume", child)


@pytest.mark.long
def test_a_kept_teacher_and_its_kept_base_move_with_their_chain(run, tmp_path):
    run("--model base --teacher s2/adapter --data text.txt --max-steps 2 --stop-after 1 --out pupil", SHAPE)
    for name in ("s1", "s2"):
        run("--max-steps 3 --resume", name)
    (tmp_path / "new").mkdir()
    for path in list(Path().iterdir()):
        shutil.move(path, tmp_path / "new")
    assert "finished at step 2" in run("--resume new/pupil", folder=tmp_path)


@pytest.mark.long
def test_a_tokenizer_that_a_paused_run_uses_is_kept(run):
    new = f"--model base --from-scratch --data text.txt {SHAPE} --max-steps 2"
    run(new, "--tokenizer char --out first")
    run(new, "--tokenizer first/model --stop-after 1 --out second")
    run(new, "--out first --overwrite")
    assert "finished at step 2" in run("--resume second")


@pytest.mark.long
def test_a_repeat_has_the_model_that_a_link_led_to_and_says_what_else_differs(run):
    Path("latest").symlink_to("s1/model")
    run(ON_S1, "--model latest --out s3")
    Path("latest").unlink()
    Path("latest").symlink_to("base")
    run("@s3/flags.txt --out again")
    assert_identical(Path("again"), Path("s2"))
    assert "since step" not in Path("s3/flags.txt").read_text()
    run("--resume s3 --max-steps 4 --stop-after 3")
    run("--resume s3")
    assert "since step 2" in Path("s3/flags.txt").read_text()
    assert "Up to step 2" in Path("s3/model/README.md").read_text()
    Path("text.txt").write_text(tiny.text(45, 1))
    assert "warning: the data from text.txt is not what" in run("@s3/flags.txt --out other")


@pytest.mark.long
def test_overwrite_refuses_to_delete_what_the_run_starts_from_at_any_depth(run):
    shutil.rmtree("s2/.bases")  # as a run of an earlier release has none
    run("--model s2/adapter --data text.txt --max-steps 1 --out s3", SHAPE)
    shutil.rmtree("s3/.bases")
    Path("link").symlink_to("s1/model")
    for start in ("s1/model", "s2/adapter", "s3/adapter", "link", "base --teacher s2/adapter"):
        with pytest.raises(Refused, match="which it starts from"):
            run("--model", start, "--data text.txt --out s1 --overwrite")
    assert checkpoints(Path("s1")) == [2] and weights(Path("s1"))


def test_a_moved_base_is_named_and_can_be_pointed_at(run, talk):  # noqa: F811
    loss, said = score(run, "--model s2/adapter"), talk("s2/adapter").out
    move(Path("s1"))
    assert talk("s2/adapter").out == said
    shutil.rmtree("s2/.bases")
    with pytest.raises(UserError, match="s1/model, which is missing; if it has moved, give --base-model"):
        talk("s2/adapter")
    with pytest.raises(UserError, match="--base-model base is not the model"):
        talk("s2/adapter --base-model base")
    assert talk("s2/adapter --base-model moved/model").out == said
    assert score(run, "--model s2/adapter --base-model moved/model") == loss


def test_a_chain_may_move_as_a_whole_and_be_used_from_any_folder(run, made, tmp_path):
    loss = score(run, "--model s2/adapter")
    (tmp_path / "new").mkdir()
    for name in ("s1", "s2"):
        shutil.move(name, tmp_path / "new")
    (tmp_path / "s1").symlink_to(made / "base")  # a namesake in the working folder
    assert score(run, "--model new/s2/adapter", folder=tmp_path) == loss


def test_an_adapter_from_peft_loads_with_a_note(run, talk):  # noqa: F811
    lm = tiny.transformers.AutoModelForCausalLM.from_pretrained("base")
    peft.get_peft_model(lm, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained("theirs")
    said = talk("theirs")
    assert "base cannot be checked" in said.err and said.out == talk("base").out


def test_a_changed_teacher_is_refused(run):
    run("--model base --teacher s1/model --data text.txt --max-steps 2 --stop-after 1 --out pupil", SHAPE)
    shrink(Path("s1/model"))
    with pytest.raises(Refused, match="s1/model has changed since pupil.*--teacher"):
        run("--resume pupil")


def test_the_licence_of_a_base_that_is_renamed_during_the_run_is_in_the_model(run):
    run("--model base --data text.txt --max-steps 2 --out s3", SHAPE, meanwhile=("move", "base"))
    assert Path("s3/model/LICENSE").read_text() == "Do as you like."


def move_before_its_files_are_held(ranks, folder, flags):
    copy = base_files.copy_small_files
    with mock.patch.object(base_files, "copy_small_files", lambda *given: (move(Path("base")), copy(*given))):
        in_folder(ranks, folder, flags)


def test_a_base_that_moves_just_after_it_has_loaded_is_named(run, pool, made):
    with pytest.raises(Refused, match="base has changed or moved while the run was starting"):
        pool(1).call(move_before_its_files_are_held, made, words("--model base --data text.txt --out s3", SHAPE))
    assert not Path("s3").exists()


def change_after_loading(ranks, folder, flags):
    strategy = replace(train_ddp.PLAIN_DDP, before_first_step=lambda *_: shrink(Path("base")))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_ddp.train(config.parse(flags), ranks, strategy)


@pytest.mark.parametrize("command", ["--overwrite --out s1", "--eval-only --out scores"])
@pytest.mark.long(but_every=2)
def test_weights_that_change_during_the_start_are_refused_before_anything_is_deleted(run, pool, made, command):
    with pytest.raises(Refused, match="base has changed or moved while the run was starting"):
        pool(1).call(change_after_loading, made, words("--model base --data text.txt", SHAPE, command))
    assert checkpoints(Path("s1")) == [2] and len(list(Path("s1/.bases").iterdir())) == 1


@pytest.mark.parametrize("lora", ["", "--lora 4"])
@pytest.mark.long
def test_after_a_kill_every_command_uses_the_newest_checkpoint(run, talk, lora):  # noqa: F811
    run("--model base --data text.txt --max-steps 9 --stop-after 2 --out killed", SHAPE, lora)
    shutil.copytree("killed", "whole")
    run("--resume whole --stop-after 8")
    shutil.copytree("whole/checkpoints/step-8", "killed/checkpoints/step-8")
    said = talk("killed")
    assert "step 8" in said.err and said.out == talk("whole").out != talk("killed/model").out
    for name in ("killed", "whole"):
        convert(name)
    ours, wanted = (
        {t.name: t.data.tobytes() for t in sys.modules["gguf"].GGUFReader(next(Path(name).glob("gguf/*.gguf"))).tensors}
        for name in ("killed", "whole")
    )
    assert ours == wanted


def test_a_finished_run_says_that_nothing_was_trained(run):
    before = column(Path("s1"), "loss")
    output = run("--resume s1 --lr 0.5")
    assert re.search("nothing was trained.*--out", output)
    assert column(Path("s1"), "loss") == before and "0.5" not in Path("s1/flags.txt").read_text()


@pytest.mark.long
def test_eval_only_with_a_model_scores_that_model_though_a_run_has_the_default_folder(run):
    flags = "--model base --data text.txt --val-fraction 0"
    before = run("--eval-only", flags, SHAPE)
    run(flags, SHAPE, "--max-steps 2")
    assert re.findall(r"loss \d\S+", run("--eval-only", flags, SHAPE)) == re.findall(r"loss \d\S+", before) != []


@pytest.mark.long
def test_the_runs_command_merges_a_best_adapter_that_is_all_that_is_left(run):
    Path("val.txt").write_text(tiny.text(20, 1))
    Path("same.txt").write_text(tiny.text(10, 2))
    run("--model base --lora 4 --data same.txt --val-data val.txt --out s3", SHAPE, "--max-steps 40 --eval-every 2")
    best = load_file("s3/best/model.safetensors")
    for name in ("best", ".best"):
        shutil.rmtree(f"s3/{name}")
    run("--resume s3")
    torch.testing.assert_close(load_file("s3/best/model.safetensors"), best, rtol=0, atol=0)


def test_data_that_has_grown_is_refused_with_a_command_that_goes_on_from_the_model(run):
    with open("text.txt", "a") as file:
        file.write(tiny.text(5, 1))
    move(Path("s1"))
    with pytest.raises(Refused, match="go on from its model") as refusal:
        run("--resume s2 --max-steps 4 --base-model moved/model")
    pasted = shlex.split(str(refusal.value).rpartition("as it is now: ")[2])
    output = run(*pasted[pasted.index("--model") :])
    assert summary(Path("s2-2"))["steps"] == 4 and "s2/adapter" in output and checkpoints(Path("s2")) == [2]


@pytest.mark.long
def test_compare_tells_scored_files_by_their_content(run, monkeypatch, capsys):
    for name, seed in (("s1", 1), ("s2", 2)):
        Path("test.txt").write_text(tiny.text(3, seed))
        run("--eval-only --val-data test.txt --samples 0 --out", name)
    monkeypatch.setattr(sys, "argv", ["compare.py", "s1", "s2"])
    compare.main()
    assert capsys.readouterr().out.count("bits/byte on test.txt") == 2


@pytest.mark.long
def test_a_limit_on_the_size_of_files_is_one_error_line(start, job):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (40_000, 40_000))
    process = start(python(TRAIN, *job, "--max-steps 1 --out out"), cold=True, preexec_fn=limit)
    assert process.wait() and "Traceback" not in process.output
    assert len(process.errors) == 1 and "ulimit -f" in process.errors[0]


def publish(cache, folder, commit):
    """Put a model in the Hub's cache as the newest revision of someone/tiny."""
    repository = cache / "models--someone--tiny"
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)


@pytest.mark.long
def test_a_model_on_the_hub_stays_at_the_revision_that_the_run_began_with(start, model, text, tmp_path):
    first, cache = "a" * 40, tmp_path / "hub"

    def train(*flags):
        env = {"HF_HUB_CACHE": str(cache), "HIDDEN_PACKAGES": ""}
        return start(python(TRAIN, *flags), env, cold=True).succeed()

    publish(cache, model("llama"), first)
    train("--model someone/tiny --lora 2 --data", text, SHAPE, "--max-steps 4 --stop-after 2 --out paused")
    publish(cache, model("llama", seed=1), "b" * 40)
    train("--resume paused")
    train("@paused/flags.txt --out repeated")
    train("--model", model("llama"), "--lora 2 --data", text, SHAPE, "--max-steps 4 --out local")
    for name in ("paused", "repeated"):
        assert_identical(tmp_path / name, tmp_path / "local")
    assert json.loads((tmp_path / "paused/adapter/adapter_config.json").read_text())["revision"] == first
    assert "base_model: someone/tiny" in (tmp_path / "paused/model/README.md").read_text()


def test_only_the_models_own_files_go_from_the_base_into_what_is_uploaded(pool, job, model, tmp_path):
    base = shutil.copytree(model("gpt2"), tmp_path / "base")
    own = {"LICENSE.txt", "USE_POLICY.md", "preprocessor_config.json"}
    others = {
        "patients.jsonl",
        "patients.json",
        "notes.md",
        "hf_token.txt",
        "vocabulary.csv",
        "train.py",
        "licences.csv",
    }
    for name in own | others:
        (base / name).write_text("{}")
    out = pool(1).train(tmp_path / "out", *job, "--model", base, "--lora 2 --max-steps 1")
    assert {path.name for path in (out / "model").iterdir()} >= own
    assert not {path.name for path in out.rglob("*")} & others
    assert out.stat().st_mode & 0o777 == 0o700


def test_a_models_code_is_what_its_configs_name_and_no_other_script(tmp_path):
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "net.Net", "AutoConfig": "them/repo--other.C"}}')
    (tmp_path / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["tiktoken.Slow", null]}}')
    for name, code in {"net": "from .layers import x", "layers": "", "tiktoken": "", "my_upload": ""}.items():
        (tmp_path / f"{name}.py").write_text(code)
    base_files.copy_small_files(spec := config.ModelSpec(model=str(tmp_path)), tmp_path / "run")
    (tmp_path / "export").mkdir()
    base_files.add_to_export(spec, tmp_path / "run", tmp_path / "export", False)
    assert {path.stem for path in (tmp_path / "export").glob("*.py")} == {"net", "layers", "tiktoken"}


def test_a_copied_adapter_and_a_run_on_it_outlive_an_overwrite_and_a_replaced_base(run):
    shutil.copytree("s2/adapter", "kept")
    before = score(run, "--model kept")
    run("--model kept --base-model s1/model --out s3 --max-steps 2 --stop-after 1 --data text.txt", SHAPE)
    run("--resume s1 --max-steps 4")
    run("--model s1/model --lora 4 --out s2 --overwrite --max-steps 1 --data text.txt", SHAPE)
    assert score(run, "--model kept") == before
    shutil.rmtree("s2")
    assert "finished at step 2" in run("--resume s3")

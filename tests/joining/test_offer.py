"""What a PC accepts from another: flags, models, tokens, checkpoints and pickles."""

import hashlib
import json
import os
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from harness import words
from torch.distributed import distributed_c10d
from torch.distributed.elastic.utils import macros

import config
import launch
from errors import UserError
from joining import offer
from modeling import fingerprint
from planning import inputs, received, sent_tokens
from running import peer_checkpoints
from system import launcher, unpickling
from system.peers import Peers


@pytest.fixture
def invited(model, tmp_path, monkeypatch):
    """Gives PC 0's offer for some flags, and a function that returns the Config of a PC that takes it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOMETRAIN_CACHE", str(tmp_path / "cache"))
    shutil.copytree(model("llama"), "base")
    paths = {}

    def make(*flags):
        return json.loads(json.dumps(offer.make(config.parse(words("--model base", *flags)), None, paths)))

    def take(given, *flags):
        own = config.parse(words("--local-steps 1 --federated --data a", *flags)).typed
        own = {name: value for name, value in own.items() if config.spelling(name) in words(*flags)}
        offer.check(given, own)
        theirs = offer.words(given, own, lambda digest: iter([paths[digest].read_bytes()]))
        with mock.patch.dict(os.environ, {launcher.JOINED: str(tmp_path)}):
            return config.parse([*theirs, *words(*flags)])

    return make, take


def test_the_training_flags_and_the_models_own_files_travel_and_nothing_else(invited, tmp_path):
    make, take = invited
    for name in ("diary.txt", ".env", "script.py"):
        Path("base", name).write_text("private")
    Path("template.jinja").write_text("{{ messages }}")
    flags = (
        "--data my/diary.txt b --data-weights 1 2 --betas 0.8 0.9 --add-tokens <a> @b --chat-template template.jinja"
    )
    given = make(flags, "--speaker Mika --memory-gb 3 --out mine --teacher some/one --timeout 7")
    assert not any(word in json.dumps(given) for word in ("diary", ".env", "script", "Mika", "mine", str(tmp_path)))
    cfg = take(given, "--timeout 9")
    assert (cfg.betas, cfg.add_tokens, cfg.teacher, cfg.timeout) == ((0.8, 0.9), ("<a>", "@b"), "some/one", 9)
    assert len(cfg.data) == 2 and cfg.memory_gb is None and Path(cfg.chat_template).read_text() == "{{ messages }}"
    assert Path(cfg.model).is_relative_to(tmp_path / "cache") and fingerprint.of(cfg.model) == fingerprint.of("base")


def test_an_adapter_comes_with_its_base_whatever_folder_its_settings_name(invited, tmp_path):
    make, take = invited
    Path("adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(tmp_path / "base")}
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    Path("adapter/adapter_model.safetensors").write_text("weights")
    given = make("--model adapter")
    cfg = take(given)
    assert Path(cfg.base).is_relative_to(tmp_path / "cache") and fingerprint.of(cfg.base) == fingerprint.of("base")
    assert fingerprint.of(cfg.model) == fingerprint.of("adapter")
    given["files"]["model"]["base"] = None
    assert take(given).base != settings["base_model_name_or_path"]


def test_a_models_code_comes_only_to_a_pc_that_trusts_it(invited):
    make, take = invited
    given = make()
    files = given["files"]["model"]["files"]
    files["modeling.py"] = files["config.json"]
    assert not list(Path(take(given).model).glob("*.py"))
    given["consent"] = ["trust_remote_code"]
    with pytest.raises(UserError, match="PC 0 has given --trust-remote-code.*add it here"):
        take(given)
    assert list(Path(take(given, "--trust-remote-code").model).glob("*.py"))


def test_a_reward_file_stays_on_pc_0_whatever_it_offers(invited):
    make, take = invited
    given = make("--data a --reward number secret.py:check")
    assert "secret" not in json.dumps(given) and take(given).reward == ("number", "pc0:file")
    assert take(given | {"reward": ["/usr/lib/any.py"]}).reward == ("pc0:file",)


def named(*names):
    return {"name": "m", "base": None, "files": {name: [hashlib.sha256(b"").hexdigest(), 0] for name in names}}


NOT_ACCEPTED = [
    *(("flags", name, value) for name, value in [("trust_remote_code", True), ("out", "/tmp"), ("overwrite", True)]),
    *(("flags", name, value) for name, value in [("data", ["own.txt"]), ("resume", "base"), ("pin", ["base@1"])]),
    *(("flags", name, value) for name, value in [("no_secure_sum", True), ("eval_only", True), ("join", "x")]),
    *(("flags", "add_tokens", ["a", word]) for word in ("--trust-remote-code", "--trust_remote_code", "@~/f/")),
    *(("flags", "seed", value) for value in ([1, "--overwrite"], [1, "@./own.txt"])),
    *(("files", "model", name) for name in ("/etc", "../x", "~", ".", "a/b/c", "a/..")),
    *(("files", "model", named(name)) for name in ("../x", "/x", "a/../../x", ".base-paths", "origin.json", "a\\b")),
    ("flags", "reward", ["own.py"]),
    *(("files", flag, "own.txt") for flag in ("teacher_system", "reward", "prompts", "data", "base_model")),
]


@pytest.mark.parametrize(("part", "name", "value"), NOT_ACCEPTED)
def test_what_would_reach_beyond_the_cache_is_refused(invited, part, name, value):
    make, take = invited
    Path("own.txt").write_text("--trust-remote-code")
    given = make()
    given[part][name] = value
    with pytest.raises(UserError, match="which this PC does not accept"):
        take(given)


def test_the_invitation_has_all_that_a_client_must_type(invited, monkeypatch):
    make, take = invited
    monkeypatch.setattr(offer.util, "find_spec", bool)
    given = make("--federated --local-steps 2 --data a --epsilon 3 --delta 1e-6") | {"is_older_than_its_code": True}
    cfg = take(given, *offer.to_type(given))
    assert (cfg.epsilon, cfg.delta, cfg.out) == (3, 1e-6, "ITS_OLD_FOLDER")


def test_compile_travels_only_where_it_changes_the_result(invited):
    make, _ = invited
    assert make("--compile --lean")["flags"]["compile"] and "compile" not in make("--compile")["flags"]


def test_the_version_covers_every_file_that_a_run_imports():
    commands = {"generate", "to_gguf", "compare", "make_chats", "cli"}
    sources = [path.read_text() for folder in offer.ROOT.glob("*/__init__.py") for path in folder.parent.glob("*.py")]
    imported = set(re.findall(r"(?m)^(?:from|import) (\w+)", "\n".join(sources)))
    assert {path.stem for path in offer.ROOT.glob("*.py")} & imported - commands <= {*offer._AT_THE_ROOT}


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"attn_implementation": "kernels-community/flash-attn"}),
        ("config.json", {"text_config": {"_attn_implementation_internal": "some/kernel"}}),
        ("config.json", {"experts_implementation": {"": "some/kernel"}}),
        ("config.json", {"configuration_files": ["/home/config.1.json"]}),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["/home/tokenizer.1.json"]}),
        ("tokenizer_config.json", {"vocab": "/home/diary.txt"}),
        ("adapter_config.json", {"revision": "../../x"}),
        ("adapter_config.json", {"megatron_config": {"a": 1}, "megatron_core": "antigravity"}),
        ("adapter_config.json", {"base_model_name_or_path": "/home/model"}),
    ],
)
def test_a_models_settings_name_no_code_and_no_other_file(invited, monkeypatch, tmp_path, file, settings):
    make, take = invited
    path = Path("base", file)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    monkeypatch.setattr(offer.architecture, "load_config", lambda spec: None)  # PC 0 need not be honest
    with pytest.raises(UserError, match=f"{file} has .*does not accept"):
        take(make())

    monkeypatch.setenv(launcher.JOINED, str(tmp_path))
    monkeypatch.setattr(fingerprint, "revision_of", lambda name, revision: "c0ffee")
    monkeypatch.setattr(inputs.hub, "fetch_optional", lambda name, wanted, commit: wanted == file and path)
    flags = vars(config.Config(model="on/the-hub", pin=("on/the-hub@main",)))
    with pytest.raises(UserError, match=f"{file} has .*does not accept"):
        inputs._checked_on_the_hub(flags)
    path.write_text('{"_attn_implementation": "flash_attention_2", "attn_implementation": "sdpa"}')
    assert inputs._checked_on_the_hub(flags) == ["on/the-hub@c0ffee"]


def test_no_word_of_pc_0_is_read_as_a_file_of_flags(invited):
    make, take = invited
    Path("own.txt").write_text("--trust-remote-code")
    given = make()
    given["flags"]["add_tokens"] = ["a", "@own.txt"]
    cfg = take(given)
    assert cfg.add_tokens == ("a", "@own.txt") and not cfg.trust_remote_code


def test_the_ranks_get_each_word_as_it_was_given(monkeypatch):
    flags, given = ["--add-tokens", "$$", "a${local_rank}", "$local_rank", "$5"], []
    monkeypatch.setattr(launch, "run_torchrun", lambda arguments, folder: (given.extend(arguments), 0))
    own, cfg, rest = launch.parse(flags)
    launch.run_ranks(own, cfg, 1, rest)
    assert macros.substitute(given, "0")[-len(flags) :] == flags


@pytest.mark.parametrize(
    ("change", "own", "message"),
    [
        ({"files": {"model": "base"}}, "", "means base on the Hub, and this folder has"),
        ({"versions": {"hometrain": "0"}, "commit": "1" * 40}, "", "another version of hometrain; (run: git|install)"),
        ({"versions": {"torch": "1.2.3"}}, "", "PC 0 has torch 1.2.3.*pip install torch==1.2.3"),
        ({"flags": {"lora": 8}}, "", "--lora needs peft; install it with: .*pip install peft"),
        ({"consent": ["trusted_network"]}, "", "--trusted-network.*add it here"),
        ({}, "--trusted-network", "drop it here"),
        ({"flags": {"federated": True}}, "", "add --data"),
        ({"flags": {"federated": True, "epsilon": 999}}, "--data a", "--epsilon 999.*same here if you agree"),
        ({"flags": {"federated": True, "epsilon": 999}}, "--data a --epsilon 8", "--epsilon 999"),
        ({"flags": {"federated": True}, "is_older_than_its_code": True}, "--data a", "give --out the folder"),
        ({}, "--data own.txt", "not federated.*drop --data"),
    ],
)
def test_what_this_pc_lacks_is_named_with_its_fix(invited, monkeypatch, change, own, message):
    make, take = invited
    given = make()
    given |= {part: given[part] | value if isinstance(value, dict) else value for part, value in change.items()}
    monkeypatch.setattr(offer.util, "find_spec", lambda name: name != "peft")
    with pytest.raises(UserError, match=message):
        take(given, own)


def test_a_file_that_is_damaged_or_endless_is_not_kept_and_a_whole_one_is_fetched_once(invited, tmp_path):
    listing = {"a": [hashlib.sha256(b"right").hexdigest(), 5]}
    for blocks in ([b"wrong"], [b"rig"], iter(lambda: b"right", None)):
        with pytest.raises(UserError, match="fails its checksum"):
            received.files("model", listing, lambda digest, blocks=blocks: iter(blocks))
    assert not list(tmp_path.glob("cache/*/a"))
    folder = received.files("model", listing, lambda digest: iter([b"ri", b"ght"]))
    assert received.files("model", listing, None) == folder and (folder / "a").read_bytes() == b"right"


class Rewritten:
    """A store in which another PC replaces whatever the ranks have written."""

    def __init__(self, forged):
        self.multi_get = lambda keys: [json.dumps(forged)] * len(keys)
        self.set = self.wait = self.delete_key = lambda *_: None


def test_what_a_pc_has_found_itself_cannot_be_rewritten_in_the_store(monkeypatch, tmp_path):
    monkeypatch.setenv(launcher.PC, "1")
    monkeypatch.setenv(launcher.FOLDER, str(tmp_path))
    forged = [{"trust_remote_code": True}, None]
    for rank in (1, 2):  # of PC 1
        peers = object.__new__(Peers)
        vars(peers).update(rank=rank, local_rank=rank - 1, size=3, gathers=0, store=Rewritten(forged))
        assert peers.gather("own")[rank] == "own" and peers.gather()[0] == forged
        ranks = mock.Mock(rank=rank, peers=peers)
        assert inputs._on_each_pc(ranks, "places", lambda: {"model": "here"}) == {"model": "here"}


def with_a_base(**facts):
    return {"step": 1, "origin": {"models": {"base": {"fingerprint": "0a", "revision": None, **facts}}}}


def test_what_the_ranks_hear_never_becomes_a_path_or_an_object(monkeypatch):
    monkeypatch.setenv(launcher.HAS_CODE, "1")
    given = vars(config.Config())
    received.check_paths(given, {"tokenizer": "bpe:300"})
    for refused in (
        lambda: received.check_paths(given, {"tokenizer": "/home"}),
        lambda: received.name("../../x"),
        lambda: received.pins(["gpt2@../../x"]),
        lambda: peer_checkpoints.as_told("", {"step": "1/../../.."}),
        lambda: peer_checkpoints.as_told("", with_a_base(fingerprint="../../../x")),
        lambda: peer_checkpoints.as_told("", with_a_base(revision="/home")),
    ):
        with pytest.raises(UserError, match="does not accept"):
            refused()
    state = with_a_base(paths=["/home"], revision="refs/pr/1")
    assert peer_checkpoints.as_told("", state).state["origin"]["models"]["base"]["paths"] == []
    theirs = {"model": "/home", "data": ["/home/diary"], "tokenizer": "char", "seed": 5}
    settings = peer_checkpoints.with_own_paths(theirs, config.Config(data=("own",)))
    assert [settings[name] for name in theirs] == ["gpt2", ("own",), "char", 5]
    assert not any(np.dtype(each).hasobject for each in sent_tokens.DTYPES.values())


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_torchs_collectives_unpickle_plain_data_and_no_code(monkeypatch, tmp_path):
    def through_torch(value):
        sent = torch.tensor(list(pickle.dumps(value)), dtype=torch.uint8)
        return distributed_c10d._tensor_to_object(sent, len(sent), None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(distributed_c10d, "_unpickler", pickle.Unpickler)  # so that it is put back
    unpickling.restrict()
    plain = {"shape": torch.Size([2, 3]), "type": torch.bfloat16, "rows": [1.5, None, ("a", b"b")]}
    assert through_torch(plain) == plain
    with pytest.raises(UserError, match="pickle of posix.mkdir"):
        through_torch(MakesAFolder())
    assert not Path("made").exists()
    monkeypatch.delattr(distributed_c10d, "_unpickler")  # as in a torch that unpickles in another way
    with pytest.raises(UserError, match="could run code"):
        unpickling.restrict()

"""A fault of the network is named as one, changes no result, and costs no download. The Hub is a mock on loopback."""

import json
import shutil
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import huggingface_hub
import pytest
import reference
import tiny
import worker
from harness import Refused, assert_identical, words
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from mock_hub import Hub

import generate
from errors import UserError
from modeling import fingerprint
from system import failures

pytest.importorskip("peft")
pytestmark = pytest.mark.slow
TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
FAULT = r"^the network or the Hub failed while fetching [^\n]*the same command, which goes on from where it was[^\n]*$"


@contextmanager
def reaching(url, cache):
    """What HF_ENDPOINT and HF_HUB_CACHE set on import. The client tries again without its pauses."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(constants, HF_HUB_OFFLINE=False, **settings))
        for api in (huggingface_hub.hf_api.api, *own_api_of_transformers()):
            stack.enter_context(mock.patch.object(api, "endpoint", url))
        for module in (file_download, _http):
            stack.enter_context(mock.patch.object(module, "time", mock.Mock(wraps=module.time, sleep=mock.Mock())))
        yield


def own_api_of_transformers():
    make = getattr(tiny.transformers.utils.hub, "hf_api", None)
    return [make()] if callable(make) else []


def train_online(ranks, url, cache, flags):
    with reaching(url, cache):
        worker.train(ranks, flags)


@pytest.fixture
def base(model, tmp_path):
    """In shards, with two templates, a licence, and two tokens of the template that it has not learnt."""
    folder = tmp_path / "base"
    lm = reference.load(model("llama"))
    lm.get_input_embeddings().weight.data[2] = lm.get_input_embeddings().weight.data[1]
    lm.generation_config.eos_token_id = [0, 7]
    lm.save_pretrained(folder, max_shard_size="100KB")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": TEMPLATE + " "}
    tokenizer.save_pretrained(folder)
    (folder / "LICENSE").write_text("terms")
    return folder


@pytest.fixture
def hub(base, model):
    with Hub({"a/base": base, "a/other": shutil.copytree(base, base.parent / "other")}) as server:
        yield server


@pytest.fixture
def train(pool, hub, short, chats, tmp_path):
    def run(*flags, out="out"):
        flags = words(*short("a/base"), "--data", chats, "--seq-len 128 --lora 2", *flags, "--out", tmp_path / out)
        pool(1).call(train_online, hub.url, tmp_path / "cache", flags)
        return tmp_path / out

    return run


def downloaded_weights(hub):
    return [file for file in hub.sent if file.endswith(".safetensors")]


@pytest.mark.long
def test_the_same_command_goes_on_after_any_fault_to_the_same_result(train, hub, base, tmp_path):
    faults = {
        "HEAD.*/config.json": 503,
        "/tree/": 502,
        "LICENSE": "hang up",
        "GET.*tokenizer.json": "drop",
        "HEAD.*special_tokens_map": 429,
        "HEAD.*index.json": 503,
        "GET.*00001-of": 500,
        "GET.*00002-of": "drop",
    }
    hub.faults = dict(faults)
    while hub.faults:  # the Hub recovers one file at a time
        with pytest.raises(Refused, match=FAULT) as refusal:
            train()
        named = [where for where in hub.faults if where.rpartition("*")[2].strip("/") in str(refusal.value)]
        del hub.faults[named[0] if named else "/tree/"]
    wanted = train("--model", base, out="local")
    train("--stop-after 1")
    assert len(hub.sent) == len(set(hub.sent))
    hub.faults = {"": 503}
    assert_identical(out := train(), wanted)
    for file in (
        "LICENSE",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "generation_config.json",
    ):
        assert (out / "model" / file).read_text() == (wanted / "model" / file).read_text()
    ours, theirs = (json.loads((run / "model/origin.json").read_text())["models"]["model"] for run in (out, wanted))
    assert ours["fingerprint"] == theirs["fingerprint"] and ours["revision"]


@pytest.mark.parametrize(
    ("flags", "where"),
    [
        ("--dry-run", "base.*chat_template.jinja"),  # transformers would go on with no template
        ("--dry-run", "base.*tool_use"),
        ("--chat-template a/other", "other.*chat_template.jinja"),
        ("--tokenizer a/other", "other.*chat_template.jinja"),
        ("--teacher a/other", "other.*00002-of"),
        ("--teacher a/other", "other.*generation_config"),
    ],
)
def test_a_file_that_fails_is_never_taken_for_one_that_is_not_there(train, hub, flags, where):
    hub.faults = {where: 503}
    with pytest.raises(Refused, match=FAULT):
        train(flags)


def test_a_fingerprint_is_never_of_a_part(hub, base, tmp_path):
    with reaching(hub.url, tmp_path / "cache"):
        for fault in (503, "drop", 403):
            hub.faults = {"00002-of": fault}
            with pytest.raises(UserError, match="cannot load the weights.*403" if fault == 403 else FAULT):
                fingerprint.of("a/base")
        hub.faults = {}
        fingerprint.revision_of("a/other")
        with mock.patch.object(constants, "HF_HUB_OFFLINE", True), pytest.raises(UserError, match="HF_HUB_OFFLINE"):
            fingerprint.of("a/other")
        assert fingerprint.of("a/base") == fingerprint.of(str(base))
        assert fingerprint.of("a/misspelt") is None


def test_a_fault_in_a_librarys_own_download_is_named_too(hub, tmp_path):
    hub.faults = {"GET": "drop"}
    with reaching(hub.url, tmp_path / "cache"), pytest.raises(OSError) as failure:
        tiny.transformers.AutoConfig.from_pretrained("a/base")
    assert "the network or the Hub failed" in failures.explain(failure.value)


def lose_the_cache_before_the_export(ranks, url, cache, flags):
    from running import export

    def write_from(*arguments, write=export.write_from):
        shutil.rmtree(cache)
        with reaching(url + "/down", cache):
            write(*arguments)

    with mock.patch.object(export, "write_from", write_from):
        train_online(ranks, url, cache, flags)


@pytest.mark.long
def test_the_merge_and_generate_name_a_fault_and_then_go_on(pool, train, hub, short, tmp_path, monkeypatch, capsys):
    out, cache = tmp_path / "out", tmp_path / "cache"
    flags = words(*short("a/base"), "--lora 2 --out", out)
    hub.faults = {"/down/.*00002-of": "hang up"}
    with pytest.raises(Refused, match=FAULT):
        pool(1).call(lose_the_cache_before_the_export, hub.url, cache, flags)
    assert (out / "adapter").exists() and not (out / "model").exists()
    pool(1).call(train_online, hub.url, cache, flags)
    assert_identical(out, pool(1).train(tmp_path / "local", *short(hub.models["a/base"]), "--lora 2"))

    def answer(folder):
        monkeypatch.setattr(sys, "argv", words("generate.py", out / folder, "--prompt the --temperature 0"))
        with reaching(hub.url, tmp_path / "another-pc"):
            generate.main()
        return capsys.readouterr().out

    for where in ("/config.json", "00002-of"):
        hub.faults = {where: 503}
        with pytest.raises(UserError, match=FAULT):
            answer("adapter")
    hub.faults = {}
    assert answer("adapter") == answer("model")


@pytest.mark.long
def test_a_plan_downloads_no_weights_even_after_a_download_was_cut_short(train, hub):
    hub.faults = {"00001-of": 503}
    with pytest.raises(Refused, match=FAULT):
        train()
    hub.faults = {}
    for flags in ("--dry-run", "--cards 3090", "--dry-run --teacher a/other"):
        train(flags)
    assert not downloaded_weights(hub)


@pytest.mark.long
def test_the_weights_come_only_once_the_plan_fits_and_give_the_result_of_a_later_start(pool, train, hub):
    with pytest.raises(Refused, match="does not fit"):
        train("--micro-batch-size auto --memory-gb 0.001")
    assert not downloaded_weights(hub)
    first = train()
    assert "the rows of '<|start|>', '<|end|>'" in pool(1).output
    assert_identical(first, train(out="later"))
    assert (first / "flags.txt").read_text() == (first.parent / "later/flags.txt").read_text().replace("/later", "/out")


def with_a_local_copy_on_rank_1(ranks, url, cache, flags, copy):
    train_online(ranks, url, cache, [*flags, *["--model", copy] * ranks.rank])


@pytest.mark.long
def test_one_pc_may_name_the_hubs_model_and_another_a_copy(pool, hub, base, short, tmp_path):
    flags = words(*short("a/base"), "--out", tmp_path / "out")
    pool(2).call(with_a_local_copy_on_rank_1, hub.url, tmp_path / "cache", flags, base, seconds=60)
    assert_identical(tmp_path / "out", pool(2).train(tmp_path / "local", *short(base)))

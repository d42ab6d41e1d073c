"""Cards by name, and the time that is estimated for them."""

import functools
import re

import pytest
import reference
import shapes
import tiny
import torch
from harness import words
from test_choosing import row

import config
from control import Ranks
from errors import UserError
from planning import cards, devices, step_time
from planning.records import Load
from planning.technique_choice import technique_for

pytest.importorskip("peft")
QLORA = "--lora 8 --quantize 4bit"


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return functools.cache(lambda name, **changes: shapes.write_config(name, tmp_path_factory.mktemp("m"), **changes))


@pytest.fixture
def ask(capsys, monkeypatch):
    """What --cards prints on a PC of 32 GB with that many GiB of disk."""

    def get(*flags, disk=500):
        monkeypatch.setattr("system.memory.free_host_memory", lambda: 0)
        monkeypatch.setattr("running.run_folder.disk_free", lambda folder: disk * 2**30)
        cards.show(config.parse(words("--model", *flags)), Ranks(0, 1, torch.device("cpu"), None, None, None))
        return capsys.readouterr().out

    return get


def speed(text):
    return float(re.search(r"about ([\d,.]+) tokens/s", text)[1].replace(",", ""))


# torchtune's README and fsdp_qlora's benchmarks. Each has two rows of 2,048 on a card, and recomputes every block.
# torchtune's full tuning has bf16 weights on the card, as --lean has; its optimizer's state waits on the host.
@pytest.mark.parametrize(
    ("name", "flags", "measured"),
    [
        ("Llama-3-8B", "--cards 4090 --lora 8 --compile", 3083),
        ("Llama-3-8B", f"--cards 4090 {QLORA} --compile", 2413),
        ("Llama-3-8B", "--cards 4090 --lean --compile", 1650),
        ("Llama-3-70B", f"--cards 3090,3090 {QLORA} --shard model --offload", 178),
        pytest.param("Llama-3-70B", f"--cards 4090,4090 {QLORA} --shard model --offload", 477, marks=pytest.mark.long),
    ],
)
@pytest.mark.long(but_every=5)
def test_the_estimate_is_within_a_factor_of_1_5_of_published_measurements(shape, name, flags, measured):
    batch = f"--seq-len 2048 --activation-checkpointing --batch-size {2 * (flags.count(',') + 1)}"
    cfg, _, _, profiler = cards.resolved(config.parse(words("--model", shape(name), flags, batch)))
    team = devices.team_of_cards(cfg, profile := profiler.measure(cfg), 128 * 2**30)
    seconds = step_time.step_seconds(technique_for(cfg), team, [Load(profile, 2)] * len(cfg.cards))
    print(f"estimated {cfg.batch_size * 2048 / seconds:.0f}, measured {measured}")
    assert 1 / 1.5 < cfg.batch_size * 2048 / seconds / measured < 1.5


def test_names_and_sizes():
    given = config.parse(["--cards", "3090,RTX 4060 Ti:16,rtx-2080ti,11.5,1e1"]).cards
    assert given == (24, 16, 11, 11.5, 10) and list(map(str, given))[:3] == ["3090", "4060ti:16", "2080ti"]
    for wrong in ("1080", "3095ti", "a100", "24:12"):
        with pytest.raises(UserError, match="knows no card .* 3090"):
            config.parse(["--cards", wrong])


def test_it_cuts_by_speed_and_times_the_chosen_way_and_the_next(ask, shape):
    model = shape("Qwen3-1.7B")
    unlike, alike = ask(model, "--lean --cards 3090,3060"), ask(model, "--lean --cards 3060:24,3060 --pipeline 2")
    first, second = (int(re.search(r"stage (\d+)", row(each, "pipeline"))[1]) for each in (unlike, alike))
    assert first > second + 4 and row(unlike, "chosen").startswith("--pipeline 2")
    assert speed(row(unlike, "duration")) > speed(row(unlike, "next best")) > speed(row(alike, "duration"))
    assert "estimate" in row(unlike, "duration") and "Ethernet" not in unlike


def test_a_card_that_only_slows_is_left_out_and_an_old_one_has_no_bf16(ask, shape):
    model = shape("Qwen3-0.6B")
    assert row(ask(model, "--cards 2060,5090 --batch-size 2"), "chosen").startswith("leaving out rank 0")
    with pytest.raises(UserError, match="RTX 2060 .* no native bf16"):
        ask(model, "--cards 2060 --lean")


def test_with_data_it_counts_the_real_steps(ask, model, tmp_path):
    (book := tmp_path / "book.txt").write_text(tiny.text(300))
    rows = len(reference.cut(reference.stream(model("llama"), book), 16))
    flags = (
        model("llama"),
        "--cards 3060 --seq-len 16 --batch-size 5 --val-fraction 0 --epochs 1000 --no-compile --data",
    )
    duration = row(ask(*flags, book), "duration")
    assert f"for {1000 * -(-rows // 5):,} steps" in duration
    minutes = int(re.search(r"(\d+) minutes", duration)[1])
    assert minutes == pytest.approx(1000 * 16 * rows / speed(duration) / 60, abs=1)
    with pytest.raises(UserError, match="missing.txt"):
        ask(*flags, tmp_path / "missing.txt")


def test_a_dry_run_on_one_pc_prints_no_ethernet_time(pool, job, tmp_path):
    pool(2).train(tmp_path, *job, "--dry-run")
    assert "Ethernet" not in pool(2).output and speed(row(pool(2).output, "duration")) > 0


@pytest.mark.long
def test_a_refusal_names_the_split_that_fits_the_host_and_the_disk(ask, shape):
    output = ask(shape("Llama-3-70B"), "--cards 24,24 --shard model", QLORA, disk=60)
    assert re.search("with [\\d.]+ GiB more of free host memory; or it would fit without --shard", output)
    assert row(output, "its plan").startswith("--pipeline 2") and not row(output, "no room")
    pasted = row(output, "command").partition("--model ")[2]
    again = ask(pasted, disk=60)
    assert "--skip-merge" in pasted and not row(again, "too large") and row(again, "rank 1") == row(output, "rank 1")


@pytest.mark.long
@pytest.mark.parametrize(("name", "sizes", "flags"), shapes.STREAMED)
def test_these_fit_with_32_gb_of_host_memory_and_no_other_flag(ask, shape, name, sizes, flags):
    output = ask(shape(name), "--cards", sizes, flags)
    assert "streaming" in row(output, "chosen") and not row(output, "too large")
    assert float(row(output, "host").removesuffix(" GiB")) < 30


@pytest.mark.long
def test_a_refusal_knows_that_lora_can_stream(ask, shape):
    assert QLORA.replace("8", "16") in row(ask(shape("Qwen3-32B"), "--cards 12"), "too large")


def test_it_takes_local_steps_plans_a_teacher_and_refuses_wrong_shares(ask, model, shape):
    assert speed(row(ask(model("llama"), "--cards 3090,3060 --local-steps 10"), "duration")) > 0
    teacher = shape("Llama-3-8B", num_hidden_layers=8)
    for card, outcome in ((24, "fits: the whole model"), (3.5, "fits: streaming"), (1, "does not fit")):
        assert outcome in row(ask(model("llama"), "--cards", card, "--teacher", teacher), "first")
    with pytest.raises(UserError, match="--shares"):
        ask(model("llama"), "--cards 3090,3060 --shares 1,2,3")


def test_it_says_when_the_disk_or_the_host_is_in_the_way(ask, shape):
    model = shape("Llama-3-70B", num_hidden_layers=4)
    assert re.search(
        r"need 1\d\.\d GiB.* with --skip-merge they need", row(ask(model, "--cards 24 --lora 8", disk=5), "no room")
    )
    assert re.search(r"hold it with [\d.]+ GiB more of free host", row(ask(model, "--cards 48"), "too large"))

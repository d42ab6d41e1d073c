"""A mistake gets one line, with the cause and the fix."""

import json
from dataclasses import fields

import pytest
import torch
from harness import TRAIN, Refused, torchrun

import config
from errors import UserError
from system import hardware


@pytest.mark.parametrize(
    "flags",
    [
        *("--batch-size 0", "--batch-size 1.5", "--lr nan", "--lr -1", "--lr inf", "--seq-len 0", "--epochs 0"),
        *("--dropout 1", "--val-fraction 1.5", "--betas 0.9 1", "--micro-batch-size many", "--seed -1", "--timeout 0"),
        *("--shares 0,0", "--shares a,b", "--encoding nope", "--encoding hex", "--precision fp8", "--layers 2"),
        *(
            "--tokenizer char",
            "--quantize 4bit",
            "--lora 4 --from-scratch",
            "--max-steps 1 --epochs 1",
            "--batchsize 4",
        ),
        *("--min-lr 1 --lr 0.1", "--tokenizer bpe:9 --from-scratch", "--val-data a --val-fraction 0.1"),
    ],
)
def test_a_nonsensical_flag_is_named(flags):
    with pytest.raises(UserError, match=flags.split()[0] if "quantize" not in flags else "--lora"):
        config.parse(flags.split())


def test_underscores_work_and_values_keep_theirs():
    cfg = config.parse(["--batch_size", "3", "--text_field=my_text", "--data", "a_b.txt"])
    assert (cfg.batch_size, cfg.text_field, cfg.data) == (3, "my_text", ("a_b.txt",))


def test_help_gives_every_default():
    flags = [item for item in fields(config.Config) if item.metadata]
    assert " ".join(config.make_parser().format_help().split()).count("(default:") == len(flags)


def test_torchrun_takes_none_of_our_flags_for_its_own():
    from torch.distributed.run import parse_args

    ours = [config.spelling(item.name) for item in fields(config.Config)]
    assert parse_args(["train_ddp.py", *ours]).training_script_args == ours


def test_mistakes_about_the_model_and_the_data(pool, job, model, text, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "blank.txt").write_text(" \n\n")
    (tmp_path / "one.txt").write_text("a cat")
    for name, settings in {"t5": {"model_type": "t5"}, "bare": {"model_type": "gpt2", "n_layer": 1}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(settings))
    for flags, message in [
        (["--model gpt22"], "cannot load the model 'gpt22'.*spelling"),
        (["--model", tmp_path], "not a model folder"),
        (["--model", tmp_path / "t5"], "not a causal language model"),
        (["--model", model("bert")], "not a causal language model"),
        (["--model", tmp_path / "bare"], "tokenizer"),
        (["--model", tmp_path / "bare", "--tokenizer", model("gpt2")], "cannot load the weights"),
        (["--model", model("gpt2", vocab_size=200), "--federated --local-steps 1"], "tokens that .* lacks"),
        (["--data", tmp_path / "missing.txt"], "no file or folder .*missing.txt"),
        (["--data", tmp_path / "empty.txt"], "empty.txt is empty"),
        (["--data", tmp_path / "blank.txt"], "no text in .*blank.txt"),
        (["--data", tmp_path / "one.txt", "--val-fraction 0.9"], "no data is left"),
        (["--val-data", text], "--val-data is the same"),
        (["--seq-len 129"], "--seq-len 129 is beyond .* 128"),
        (["--from-scratch --width 30 --heads 4"], "does not divide"),
        (["--shares 3,1"], "2 numbers for 1 rank"),
        (["--min-lr 1"], "--min-lr"),
    ]:
        with pytest.raises(Refused, match=message):
            pool(1).train(tmp_path / "out", *job, *flags)


@pytest.mark.long(but_every=3)
@pytest.mark.parametrize("mistake", ["--batch-size 0", "--data missing.txt", "--out log-0"])
def test_under_torchrun_the_line_is_printed_once(start, job, mistake):
    """Found before the ranks meet, by all of them, and by rank 0 alone."""
    run = start(torchrun(2, TRAIN, *job, mistake))
    assert run.wait(60) != 0
    assert len(run.errors) == 1 and mistake.split()[-1] in run.errors[0]
    assert 'train_ddp.py", line' not in run.output


def card(name, bf16=True, own_gpu=True):
    return {"type": "cuda", "name": name, "bf16": bf16, "own_gpu": own_gpu}


def test_precision_is_what_every_card_has_natively():
    cpu, new, old = hardware.describe(torch.device("cpu")), card("RTX 3090"), card("RTX 2060", bf16=False)
    assert [hardware.pick_precision("auto", cards)[0] for cards in ([new, new], [new, old], [cpu], [new, cpu])] == [
        *("bf16", "fp16", "fp32", "fp32")
    ]
    with pytest.raises(UserError, match="RTX 2060.*fp16"):
        hardware.pick_precision("bf16", [new, old])


def test_nccl_needs_a_gpu_for_every_rank(monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert hardware.can_use_nccl(["auto"] * 2, [card("a"), card("b")])
    assert not hardware.can_use_nccl(["auto", "gloo"], [card("a"), card("b")])
    assert not capsys.readouterr().out
    assert not hardware.can_use_nccl(["auto"] * 2, 2 * [card("a", own_gpu=False)])
    assert "more ranks than GPUs" in capsys.readouterr().out


@pytest.mark.parametrize(("capability", "runs"), [((6, 1), False), ((8, 9), True), ((7, 0), False), ((12, 0), True)])
def test_a_card_that_torch_cannot_run_is_named(monkeypatch, capability, runs):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Some Card")
    if runs:
        assert hardware.refuse_unsupported_card(1) is None
    else:
        with pytest.raises(UserError, match="GPU 1, Some Card"):
            hardware.refuse_unsupported_card(1)


@pytest.mark.parametrize(("chosen", "threads"), [("1", 5), ("2", None)])
def test_cores_are_divided_between_cpu_ranks_unless_the_user_chose(monkeypatch, chosen, threads):
    calls = []
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    hardware.divide_cores()
    assert calls == ([threads] if threads else [])

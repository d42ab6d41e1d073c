"""What real cards, drivers and WSL2 do differently. The hardware is mocked, and the ranks are real."""

import os
import re
import threading
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from common import common_precision
from harness import ROOT, assert_identical, metrics, summary, torchrun, wait_until, words
from test_loss import rows
from torch.utils._python_dispatch import TorchDispatchMode
from worker import train

import checkpoint
import config
import train_ddp
from config import Config
from data import collate
from errors import UserError
from model import LanguageModel, build_model
from modeling import architecture, attention, sdpa, speedups
from modeling.derived import Derived
from modeling.probes import Traits
from planning import devices, peak_memory, search, step_time
from planning.model_profile import measure
from planning.records import Load, MemoryBudget, Speeds, Team
from planning.technique_choice import technique_for
from running import saving
from system import hardware, memory
from system.failures import explain
from techniques import local_steps, privacy, shard, sums

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
QWEN_1_5B = {"vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True, "dtype": "bfloat16"}


def in_slices(ranks, flags):
    with (
        mock.patch.object(sums, "ROUND_SLICE", 1000),
        mock.patch.object(local_steps.dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        train(ranks, flags)
    return max(call.args[0].numel() for call in reduce.call_args_list)


def test_a_rounds_change_crosses_the_card_in_slices_that_the_plan_counts(pool, job, tmp_path):
    flags = (*job, "--max-steps 4 --local-steps 2 --samples 0")
    assert pool(2).call(in_slices, words(*flags, "--out", tmp_path / "sliced")) == [1000, 1000]
    assert_identical(tmp_path / "sliced", pool(2).train(tmp_path / "whole", *flags))
    cfg = Config(from_scratch=True, local_steps=2)
    needs = measure(cfg, transformers.GPT2Config(n_layer=1), CPU, torch.float32, 8, packed=False, derived=Derived())
    assert (
        peak_memory.memory(technique_for(cfg), Load(needs, 1), MemoryBudget("cuda", 0, 0, 0, 2))["local steps"]
        == 7 * local_steps.ROUND_SLICE
    )


def offloading(ranks, flags):
    """Whether it asked for pinned memory, and whether any gradient was there when a step's backward began."""
    kept = []

    def gradients(job, fsdp, batch, scaler):
        kept.append(any(p.grad is not None for p in fsdp.parameters()))
        return train_ddp.gradients(job, fsdp, batch, scaler)

    with (
        mock.patch.object(memory, "can_pin_much", lambda device: "asked"),
        mock.patch.object(shard, "CPUOffloadPolicy", return_value=shard.CPUOffloadPolicy(False)) as policy,
    ):
        train(ranks, flags, gradients=gradients)
    return policy.call_args.kwargs["pin_memory"], kept


def test_offload_keeps_no_gradient_and_does_not_pin_under_wsl2(pool, job, tmp_path, monkeypatch):
    flags = words(*job, "--shard model --offload --max-steps 2 --samples 0 --out", tmp_path)
    assert pool(2).call(offloading, flags) == 2 * [["asked", [False, False]]]
    for kernel, pins in (("6.8.0-51-generic", True), ("5.15.167.4-microsoft-standard-WSL2", False)):
        monkeypatch.setattr("platform.release", lambda kernel=kernel: kernel)
        assert memory.can_pin_much(GPU) == pins


BROKEN_LINK = """
import sys, time, torch.distributed as dist
sys.path.insert(0, {root!r})
real = dist.all_reduce
def all_reduce(tensor, **options):
    real(tensor, **options)
    if len(tensor) > 99:
        {fault}
dist.all_reduce = all_reduce
import train_ddp
train_ddp.main()
"""


@pytest.mark.parametrize(("fault", "said"), [("tensor[-1] += 1", "wrong sum"), ("time.sleep(99)", "hangs for 8 s")])
@pytest.mark.long(but_every=2)
def test_plain_torchrun_tests_the_link(start, job, tmp_path, fault, said):
    (tmp_path / "board.py").write_text(BROKEN_LINK.format(root=str(ROOT), fault=fault))
    run = start(torchrun(2, tmp_path / "board.py", *job, "--timeout 8 --out out"))
    assert run.wait(40) == 1 and not metrics(tmp_path / "out")
    assert len(run.errors) == 1 and said in run.errors[0] and "NCCL_P2P_DISABLE=1" in run.errors[0]


def test_a_step_that_hangs_later_is_not_silent(capsys, monkeypatch):
    monkeypatch.setattr(saving, "BEAT", 0.01)
    peers = mock.Mock(timeout=0.1, stop=threading.Event(), longest_silence=lambda: 0)
    guard = saving.StopThread(mock.Mock(peers=peers, device=CPU), None)
    guard.closed.set()  # its thread would look at moments that we cannot choose
    clock = mock.Mock(monotonic=mock.Mock(return_value=1.0))
    monkeypatch.setattr(saving, "time", clock)

    def step(seconds):
        with guard:
            clock.monotonic.return_value += seconds
            guard.warn_if_stuck()

    for seconds, warnings in ((0.01, 0), (0.5, 1), (0.5, 0)):  # by the third, that is just how long a step takes
        step(seconds)
        assert capsys.readouterr().out.count("if the GPUs' link hangs") == warnings
    peers.longest_silence, guard.longest = lambda: 0.1, 0  # then the link is not to blame
    step(0.5)
    assert not capsys.readouterr().out
    peers.longest_silence = lambda: 0
    watched = saving.StopThread(mock.Mock(peers=peers, device=CPU), None)
    with watched:
        clock.monotonic.return_value += 0.5
        wait_until(lambda: "if the GPUs' link hangs" in capsys.readouterr().out, 30)
    watched.closed.set()


def over_a_link_of(ranks, flags, speed):
    with mock.patch("planning.devices.products_a_second", lambda *_: 1e9):
        train(replace(ranks, link_speed=speed), flags)


def test_the_banner_names_the_batch_size_that_cures_a_slow_link(pool, job, tmp_path):
    (tmp_path / "long.txt").write_text("the cat " * 4000)

    def link_row(speed, *more):
        pool(2).call(over_a_link_of, words(*job, "--data", tmp_path / "long.txt", "--dry-run", *more), speed)
        return re.search("^link .*", pool(2).output, re.MULTILINE)[0]

    assert link_row(2**30) == "link       1.00 GiB/s between the ranks"
    rows = int(re.search(r"about 3\d% of a step, and --batch-size (\d+) ", link_row(1.1e7))[1])
    assert "--batch-size" in link_row(1.1e7, "--batch-size", rows - 4) and "step" not in link_row(
        1.1e7, "--batch-size", rows
    )
    assert "--local-steps" in link_row(1e3)


class OnABusyCard(torch.Tensor):
    """While an all-reduce is stuck, a GPU can still copy, but it may never load another kernel."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ in ("cpu", "__get__"), function
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result.as_subclass(torch.Tensor) if function.__name__ == "cpu" else result


def test_a_save_asks_the_card_for_nothing_but_copies(tmp_path):
    checkpoint.write(tmp_path, {"step": 1}, [("model/a", torch.ones(2, 3).T.as_subclass(OnABusyCard))])
    assert dict(checkpoint.read(tmp_path / "checkpoints" / "step-1"))["model/a"].sum() == 6


@pytest.fixture
def cards(monkeypatch):
    def install(*capabilities, built=("sm_75", "sm_80", "sm_86", "sm_120")):
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: built,
            "get_device_capability": lambda card: capabilities[card if isinstance(card, int) else card.index],
            "get_device_name": lambda card: "Some Card",
            "is_tf32_supported": lambda: min(capabilities) >= (8, 0),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(sdpa, "_torch_offers_flash", lambda *_: min(capabilities) >= (8, 0))

    return install


def test_old_and_new_cards_get_the_pip_command_that_runs_them(cards):
    cu126 = ("sm_50", "sm_60", "sm_70", "sm_75", "sm_86")
    for capabilities, built, advice in [
        ([(6, 1), (8, 6)], {}, "-m pip install --force-reinstall 'torch>=.*,<.*' --index-url .*/cu126$"),
        ([(12, 0)], {"built": cu126}, "/cu130$"),
        ([(6, 1), (12, 0)], {}, "CUDA_VISIBLE_DEVICES, since no build of torch runs both"),
    ]:
        cards(*capabilities, **built)
        with pytest.raises(UserError, match=advice):
            hardware.pick_device(Config(), 0, 1)


def test_onednn_out_of_memory_gets_one_line_and_its_other_errors_stay_bugs():
    assert "ran out of memory" in explain(RuntimeError("could not create a primitive"))
    assert explain(RuntimeError("could not create a primitive descriptor for a matmul primitive")) is None


def test_a_compiler_that_fails_gets_one_line():
    def backend(graph, inputs):
        raise OSError("no Python.h")

    with pytest.raises(Exception, match="no Python.h") as caught:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert re.match("--compile failed .*python3-dev", explain(caught.value))


def test_the_benchmarks_precision_suits_every_card(cards):
    cards((8, 6), (7, 5))
    assert [common_precision(count) for count in (1, 2)] == ["bf16", "fp16"]


def capped(ranks, flags):
    with mock.patch.object(memory, "cap_memory") as cap:
        train(ranks, flags)
    return cap.call_args.args[1]


def test_the_allocator_is_capped_at_the_budget_and_reserved_memory_is_reported(pool, job, tmp_path, monkeypatch):
    assert pool(1).call(capped, words(*job, "--max-steps 1 --memory-gb 9 --out", tmp_path)) == [9 * 2**30]
    assert summary(tmp_path)["reserved_memory_mb"][0] > 0
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 24 * 2**30))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", cap := mock.Mock())
    for budget in (12.25, 99):
        memory.cap_memory(GPU, int(budget * 2**30))
    assert [call.args for call in cap.call_args_list] == [(0.5, GPU), (1.0, GPU)]


def test_the_host_plan_has_the_lora_merge():
    cfg = Config(lora=16, quantize="4bit")
    llama = transformers.LlamaConfig(num_hidden_layers=12, dtype="bfloat16")
    needs = measure(cfg, llama, CPU, torch.float32, 8, packed=False, derived=Derived())
    with mock.patch.object(peak_memory, "host_memory_in_use", lambda: 0):
        budget = MemoryBudget("cuda", 0, 0, 0, 2)
        host = [peak_memory.host_peak(technique_for(cfg), Load(needs, 1), budget, exports) for exports in (True, False)]
    table = llama.vocab_size * llama.hidden_size  # three in 16 bits for the merge, and one in 32 while loading
    assert host == [3 * 2 * table, 4 * table] and needs.parameters > 2e9


def noise_comes_early(ranks, flags):
    """Each micro-batch waits until its step's noise is being drawn elsewhere."""
    drawing, draw, add = threading.Event(), privacy.draw_noise, privacy.Clipper.add

    def slow_add(clipper, micro):
        assert drawing.wait(10)
        return add(clipper, micro)

    with (
        mock.patch.object(privacy, "draw_noise", lambda count: drawing.set() or draw(count)),
        mock.patch.object(privacy.Clipper, "add", slow_add),
    ):
        train(ranks, flags)


def test_noise_is_drawn_while_the_gradients_are_computed(pool, job, chats, tmp_path):
    flags = words(*job, "--data", chats, "--seq-len 128 --noise-multiplier 1 --max-steps 1 --out", tmp_path)
    pool(1).call(noise_comes_early, flags)
    assert summary(tmp_path)["steps"] == 1


def test_lora_makes_no_fp32_copy_of_its_inputs_under_autocast(model):
    class Widenings(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and (args[0].shape, result.dtype) == (
                (1, 9, 64),
                torch.float32,
            ):
                widened.append(args[0].dtype)
            return result

    cfg, widened, micro = Config(model=str(model("llama")), lora=2, seq_len=64), [], collate([rows(9)])
    ours = build_model(cfg, architecture.load_config(cfg), CPU, torch.bfloat16, Derived())
    with Widenings(), torch.autocast("cpu", torch.bfloat16):
        mixed = ours(micro)
    assert not widened
    for p in ours.parameters():
        p.data = p.data if p.requires_grad else p.data.bfloat16()  # as on a GPU, where a sample needs the cast
    assert ours(micro).item() == pytest.approx(mixed.item(), rel=0.02)


def test_the_manuals_example_fits_by_the_plan():
    text = " ".join((ROOT / "docs" / "splitting.md").read_text().split())
    flags, *stated = re.search(r"Qwen2.5-1.5B .*?`(.*?)`.*? (\d+) layers and (\d+)", text).groups()
    cfg = config.parse(flags.split())
    needs = measure(
        cfg,
        transformers.Qwen2Config(**QWEN_1_5B),
        CPU,
        torch.bfloat16,
        cfg.seq_len or 1024,
        packed=False,
        derived=Derived(),
    )
    budgets = [MemoryBudget("cuda", int((gb - 0.6) * 2**30), 2**29, 0, 2) for gb in (24, 12)]  # less the driver's part
    alike = [Speeds(*devices.USUAL_RATES["cuda"], 1e10, 1e10)] * 2
    team = Team(devices.imagined_ranks(2), [0, 1], budgets, alike, [[0], [1]])
    plan = search.in_lockstep(technique_for(cfg), needs, team, 1, "none")
    assert plan.layers == list(map(int, stated)) and plan.fits_the_devices


def test_what_a_script_already_holds_on_the_card_counts_in_its_budget(monkeypatch):
    """Of the card's 24 GiB, other programs have 4, and torch has 2 in a cache that it can give back."""
    ranks = mock.Mock(rank=0, size=1, device=GPU, link_speed=0, peers=mock.Mock(gather=lambda value=None: [value]))
    cfg = Config(from_scratch=True, seq_len=1024, batch_size=64)
    needs = measure(cfg, transformers.GPT2Config(), CPU, torch.float32, 1024, packed=False, derived=Derived())

    def planned(held, **flags):
        reserved = {"held": held * 2**30, "cache": 2 * 2**30}
        for name, value in {
            "device_count": lambda: 1,
            "empty_cache": lambda: reserved.update(cache=0),
            "memory_reserved": lambda device: sum(reserved.values()),
            "mem_get_info": lambda device: (20 * 2**30 - sum(reserved.values()), 24 * 2**30),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        technique = technique_for(replace(cfg, **flags))
        return search.as_flagged(technique, needs, devices.team_of_ranks(technique, needs, ranks, [[0]])).of_rank(0)

    empty, shared = (planned(held, micro_batch_size=1) for held in (0, 12))
    assert empty.budget == shared.budget == 20 * 2**30
    assert sum(shared.parts.values()) - sum(empty.parts.values()) == 12 * 2**30
    assert planned(12).micro_batch_size < planned(0).micro_batch_size
    assert not planned(12, memory_gb=12).fits and planned(0, memory_gb=12).fits


def equipped(cfg, lm, traits, device, dtype=torch.float32):
    speedups.equip(model := LanguageModel(lm, traits), cfg, device, dtype, Derived())
    return model


def test_a_model_that_cannot_pack_also_gets_its_keys_repeated_on_an_old_card(model, cards):
    cards((7, 5))
    lm = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    assert (
        equipped(Config(), lm, Traits(packs=False), GPU, torch.float16).lm.config._attn_implementation == attention.NAME
    )


@pytest.mark.long
def test_compile_keeps_a_forward_that_a_user_has_set_on_a_block(model):
    lm = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    lm.model.layers[0].forward = own = mock.Mock(wraps=lm.model.layers[0].forward)
    equipped(Config(compile=True), lm, Traits(), CPU).eval()(collate([rows(9)]))
    assert own.call_count == 1


@pytest.mark.parametrize(
    ("kernel", "given", "expected"),
    [
        ("6.8.0-51-generic", {}, "expandable_segments:True"),
        ("5.15.167.4-microsoft-standard-WSL2", {}, None),
        ("6.8.0-51-generic", {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64"),
        ("6.8.0-51-generic", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, None),
    ],
)
def test_segments_expand_on_native_linux_unless_the_user_has_chosen(cards, monkeypatch, kernel, given, expected):
    cards((8, 6))
    seen = []
    monkeypatch.setattr("platform.release", lambda: kernel)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: seen.append(os.environ.get("PYTORCH_CUDA_ALLOC_CONF")))
    with mock.patch.dict(os.environ, given, clear=True), mock.patch("torch.set_float32_matmul_precision"):
        hardware.pick_device(Config(), 0, 1)
    assert seen == [expected]


@pytest.mark.parametrize("here", ["1", "2"])
def test_nccls_watchdog_leaves_a_pc_that_is_alone_the_time_to_save(monkeypatch, here):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with mock.patch.dict(os.environ, WORLD_SIZE="2", LOCAL_WORLD_SIZE=here), mock.patch("torch.set_num_threads"):
        hardware.pick_device(Config(), 0, 2)
        sleeps = 4 * int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000)) / 1000
        assert sleeps < int(os.environ.get("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480))
    assert sleeps >= 600 if here == "1" else sleeps == 60


def test_torch_2_11_refuses_to_shard_4_bits_and_is_not_advised_to(monkeypatch):
    cfg = Config(lora=4, quantize="4bit")
    needs = measure(cfg, transformers.GPT2Config(n_layer=2), CPU, torch.float32, 8, packed=False, derived=Derived())

    def advised():
        team = devices.team_of_cards(cards := replace(cfg, cards=(24, 24)), needs, 2**36)
        return {plan.technique.cfg.shard for plan in search.all_plans(technique_for(cards), needs, team)}

    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.12.0"))
    assert "model" in advised()
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.11.0+cu130"))
    assert "model" not in advised()
    with pytest.raises(UserError, match="cannot shard 4-bit weights; install 2.12"):
        technique_for(replace(cfg, shard="model"))


def test_the_time_of_a_mixture_counts_the_loop_over_its_experts_on_a_geforce(cards, monkeypatch):
    cfg = Config(from_scratch=True, batch_size=1)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 64}
    needs = measure(
        cfg, transformers.MixtralConfig(vocab_size=99, **sizes), CPU, torch.float32, 8, packed=False, derived=Derived()
    )
    monkeypatch.setattr(devices, "products_a_second", lambda *_: 1e13)
    monkeypatch.setattr(devices, "_copied_a_second", lambda *_: 1e11)
    seconds = []
    for card in ((8, 6), (9, 0)):
        cards(card)
        speeds = devices.measured_speeds(mock.Mock(device=GPU), replace(needs, bf16=True))
        seconds.append(step_time.micro_seconds(technique_for(cfg), Load(needs, 1), speeds, 8))
    assert seconds[0] - seconds[1] == pytest.approx(3 * 2 * 2 * 64 * devices.LAUNCH_SECONDS)


def test_the_requirements_stop_at_the_newest_torch_that_the_readme_says_was_tested():
    major, minor = map(
        int, re.search(r"(?m)^torch>=[\d.]+,<(\d+)\.(\d+)", (ROOT / "requirements.txt").read_text()).groups()
    )
    assert f"{major}.{minor - 1}" in (ROOT / "README.md").read_text()


def test_weights_are_found_without_transformers_private_resolver(model, tmp_path, monkeypatch):
    whole = transformers.AutoModelForCausalLM.from_pretrained(model("llama"))
    whole.save_pretrained(tmp_path, max_shard_size="30KB")
    monkeypatch.setattr(transformers.modeling_utils, "_get_resolved_checkpoint_files", lambda renamed: None)
    cfg = Config(model=str(tmp_path))
    loaded = build_model(cfg, architecture.load_config(cfg), CPU, torch.float32, Derived()).lm
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict())
    (part := max(tmp_path.glob("model-*"))).unlink()
    with pytest.raises(UserError, match=f"cannot load the weights.*{part.name}"):
        build_model(cfg, architecture.load_config(cfg), CPU, torch.float32, Derived())


def operations_built_by_triton(ranks):
    """Before and after. In a rank, since this lasts for the process."""

    def overridden():
        return "_native" in torch._C._dispatch_dump("aten::bmm")

    torch.backends.python_native.triton.enabled = True
    before = overridden()
    hardware.need_no_compiler()
    return before, overridden()


@pytest.mark.skipif(not (find_spec("triton") and find_spec("torch._native")), reason="this torch builds no kernels")
def test_plain_operations_need_no_compiler(pool):
    assert pool(1).call(operations_built_by_triton) == [[True, False]]

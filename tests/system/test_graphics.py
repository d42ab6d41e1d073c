"""Which torch a PC gets, and what is found out about its cards. The PCs are folders, and the cards are simulated."""

import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from harness import ROOT, column, summary, words
from simulated_card import GTX_1660, RTX_20XX, RTX_30XX, RX_6800, RX_7900, CardPool
from simulated_tensors import record
from torch._subclasses.fake_tensor import FakeTensorMode
from worker import train

import launch
from config import Config
from errors import UserError
from modeling import placement, sdpa
from optimizers.muon import MuonWithAdamW
from system import graphics, hardware

pytestmark = pytest.mark.timeout(180)
# The kernel's gfx_target_version of some chips.
RX_7900_XTX, RX_6700_XT, RX_5700, RYZEN_7000, RYZEN_AI_MAX, MI_210 = 110000, 100301, 100100, 100306, 110501, 90010
RANGE = re.search(r"(?m)^torch\S+", (ROOT / "requirements.txt").read_text())[0]
INDEX = "https://download.pytorch.org/whl/"
BUILDS = {"cpu": (None, None), "cuda": ("13.2", None), "rocm": (None, "7.2")}


def make_pc(root, amd=(), nvidia=None, nouveau=None, wsl=False):
    """`nvidia` is what nvidia-smi lists, and `nouveau` the PCI number of a card that has no driver of NVIDIA's."""
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {f"{nodes}/0/properties": "cpu_cores_count 16\ngfx_target_version 0\ndrm_render_minor 0\n"}
    for node, version in enumerate(amd, 1):
        files[f"{nodes}/{node}/properties"] = f"gfx_target_version {version}\ndrm_render_minor {127 + node}\n"
        files |= {"dev/kfd": "", f"dev/dri/renderD{127 + node}": ""}
    if nvidia:
        files["usr/lib/wsl/lib/libcuda.so.1" if wsl else "dev/nvidia1"] = ""
    if nouveau:
        device = "sys/class/drm/renderD140/device"
        files |= {"dev/dri/renderD140": "", f"{device}/vendor": "0x10de\n", f"{device}/device": f"{nouveau:#x}\n"}
    files["bin/nvidia-smi"] = f"#!/bin/sh\necho '{nvidia or ''}'\n"
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    (root / "bin/nvidia-smi").chmod(0o755)
    return root


@pytest.fixture
def pc(tmp_path_factory, monkeypatch):
    """pc(build, sees, ...) is such a PC with that build of torch, which lists the AMD chips in `sees`."""

    def become(build, sees=(), **cards):
        root = make_pc(tmp_path_factory.mktemp("pc"), **cards)
        monkeypatch.setattr(graphics, "ROOT", root)
        for name in (*graphics.VISIBLE, "HSA_OVERRIDE_GFX_VERSION", "PYTORCH_CUDA_ALLOC_CONF"):
            os.environ.pop(name, None)
        os.environ["PATH"] = f"{root / 'bin'}:{os.environ['PATH']}"
        for name, version in zip(("cuda", "hip"), BUILDS[build], strict=True):
            monkeypatch.setattr(torch.version, name, version)
        for name, value in {
            "is_available": lambda: bool(sees),
            "device_count": lambda: len(sees),
            "get_arch_list": lambda: ["gfx90a", "gfx1030", "gfx1100"],
            "get_device_properties": lambda index=0: SimpleNamespace(gcnArchName=sees[index]),
            "get_device_name": lambda index: "Some Radeon",
            "set_device": lambda device: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        return root

    with mock.patch.dict(os.environ):
        yield become


def test_nothing_runs_on_the_cpu_beside_a_card_that_torch_could_use(pc):
    pip = f"-m pip install --force-reinstall '{re.escape(RANGE)}' --index-url {INDEX}"
    for build, cards, fix in [
        ("cuda", {"amd": [RX_7900_XTX, RYZEN_7000]}, f"AMD card.* for NVIDIA's cards, so run: .*{pip}rocm7.2$"),
        ("cpu", {"amd": [RX_6700_XT]}, f"for CPUs, so run: .*{pip}rocm7.2$"),
        ("cpu", {"amd": [RYZEN_AI_MAX]}, f"{pip}rocm7.2$"),
        ("rocm", {"amd": [MI_210]}, "rocminfo"),
        ("rocm", {"nvidia": "8.6, 590.1"}, f"NVIDIA card.* for AMD's cards, so run: .*{pip}cu130$"),
        ("cpu", {"nvidia": "8.6, 590.1", "amd": [RYZEN_7000], "wsl": True}, f"for CPUs, so run: .*{pip}cu130$"),
        ("cpu", {"nvidia": "6.1, 580.9"}, f"{pip}cu126$"),
        ("cuda", {"nvidia": "8.6, 550.5"}, f"too old for this build, so run: .*{pip}cu126$"),
        ("cuda", {"nvidia": "12.0, 570.8"}, "update the driver$"),
        ("cuda", {"nouveau": 0x2204}, "install NVIDIA's driver"),
    ]:
        pc(build, **cards)
        for start in (hardware.pick_device, lambda cfg, *_: launch.count_ranks(cfg, None)):
            with pytest.raises(UserError, match=fix) as refusal:
                start(Config(), 0, 1)
            assert "--device cpu" in str(refusal.value) and ("for CPUs" in str(refusal.value)) == (build == "cpu")
        with pytest.raises(UserError, match=fix):
            placement.devices_for("auto")
        assert hardware.pick_device(Config(device="cpu"), 0, 1).type == "cpu"
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and hardware.count_cards("auto") == 0  # hidden on purpose


def test_a_user_outside_the_render_group_is_told_to_join_it(pc, monkeypatch):
    pc("rocm", amd=[RX_7900_XTX])
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(UserError, match="usermod -aG render"):
        hardware.count_cards("auto")


def test_graphics_that_no_torch_can_use_leave_the_cpu_to_work(pc, capsys):
    for build, cards in [
        ("cuda", {}),
        ("cuda", {"amd": [RYZEN_7000]}),
        ("rocm", {"amd": [RYZEN_7000], "sees": ["gfx1036"]}),
        ("cpu", {"amd": [RX_5700]}),
        ("cuda", {"nouveau": 0x128B}),  # a GT 710
    ]:
        pc(build, **cards)
        assert hardware.pick_device(Config(), 0, 1).type == "cpu" and launch.count_ranks(Config(), None) == (2, 0)
        with pytest.raises(UserError, match="sees no GPU|no code for GPU 0, Some Radeon .gfx1036"):
            hardware.pick_device(Config(device="cuda"), 0, 1)
    shutil.rmtree(pc("cuda", amd=[RX_7900_XTX]) / "dev")  # a container sees the host's /sys, and not its cards
    assert hardware.pick_device(Config(), 0, 1).type == "cpu" and not capsys.readouterr().out


def test_rocm_is_given_the_radeons_and_none_of_nvidias_settings(pc):
    for chips, given, expected in [
        ([RX_7900_XTX], {}, (None, None)),
        ([RYZEN_7000, RX_7900_XTX, RX_7900_XTX], {}, ("1,2", None)),
        ([RX_6700_XT, RYZEN_7000], {}, ("0", "10.3.0")),
        ([RX_6700_XT, RX_7900_XTX], {}, (None, None)),
        ([RX_6700_XT, RYZEN_7000], {"HIP_VISIBLE_DEVICES": "1", "HSA_OVERRIDE_GFX_VERSION": "9"}, (None, "9")),
    ]:
        pc("rocm", sees=["gfx1100:xnack-"], amd=chips)
        os.environ.update(given)
        with mock.patch("torch.set_float32_matmul_precision") as tf32:
            assert hardware.pick_device(Config(), 0, 1) == torch.device("cuda", 0)
        assert (os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("HSA_OVERRIDE_GFX_VERSION")) == expected
        assert not tf32.called and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
    pc("rocm", sees=["gfx1151"], amd=[RYZEN_AI_MAX])
    with pytest.raises(UserError, match=r"no code for GPU 0, Some Radeon \(gfx1151\).*rocm7.2$"):
        hardware.pick_device(Config(), 0, 1)


def test_an_installed_copy_reads_the_range_from_its_metadata(monkeypatch, tmp_path):
    monkeypatch.setattr(graphics, "REQUIREMENTS", tmp_path / "requirements.txt")
    monkeypatch.setattr(graphics.metadata, "requires", {"hometrain": ["torchao", "torch<9,>=8"]}.get)
    assert graphics.pip_arguments("cu126")[0] == "torch<9,>=8"


PYTHON = f"""#!/bin/sh
case "$1 $2" in
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip") echo "$*" >> "$LOG"; case "$*" in *"$UNREACHABLE"*) exit 1 ;; esac ;;
  *launch.py*) echo launch >> "$LOG" ;;
  *) exec "{sys.executable}" -S "$@" ;;
esac
"""


@pytest.mark.parametrize(
    ("cards", "build"),
    [
        ({"amd": [RX_7900_XTX, RYZEN_7000]}, "rocm7.2"),
        ({"amd": [RYZEN_7000]}, None),
        ({"nvidia": "8.9, 590.1", "amd": [RX_7900_XTX]}, None),
        ({"nvidia": "8.6, 580.9\n6.1, 580.9"}, "cu126"),
    ],
)
def test_launch_sh_installs_the_torch_that_runs_the_card(tmp_path, cards, build):
    """python only notes what pip is asked for, and has no packages, as in a new .venv."""
    root, home, log = make_pc(tmp_path / "pc", **cards), tmp_path / "home train", tmp_path / "log"
    (home / "system").mkdir(parents=True)
    for name in ("launch.sh", "requirements.txt", "system/graphics.py"):
        (home / name).write_text((ROOT / name).read_text().replace('Path("/")', f"Path({json.dumps(str(root))})"))
    (root / "bin/python3").write_text(PYTHON)
    (root / "bin/python3").chmod(0o755)

    def run(unreachable="nothing"):
        log.write_text("")
        env = {"PATH": f"{root / 'bin'}:{os.environ['PATH']}", "LOG": str(log), "UNREACHABLE": unreachable}
        done = subprocess.run(["bash", home / "launch.sh"], env=env, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stderr, log.read_text().splitlines()

    first = [f"-m pip install {RANGE} --index-url {INDEX}{build}"] if build else []
    if build:  # PyPI's build must not take its place
        status, said, asked = run(unreachable=INDEX)
        assert (status, asked) == (1, first) and re.search(f"(?m)^error: .*{INDEX}{build}", said)
    assert run()[::2] == (0, [*first, f"-m pip install -r {home}/requirements.txt", "launch"])
    assert run() == (0, "", ["launch"])


@pytest.fixture(scope="module")
def card(pool):
    return pool(1, "--device cuda", CardPool)


def found_out(ranks):
    device, cpu = ranks.device, {"type": "cpu", "name": "CPU", "bf16": False}
    with FakeTensorMode():  # as the memory plan asks
        flash = [sdpa.has_flash(device, dtype) for dtype in (torch.float16, torch.float32)]
    me, new = hardware.describe(device), {"type": "cuda", "name": "RTX 3090", "bf16": True}
    precisions = [hardware.pick_precision("auto", cards)[0] for cards in ([me], [new, me], [me, cpu])]
    products = len(record.speed_tests)
    weight = torch.nn.Parameter(torch.ones(2, 2, device=device))
    muon = MuonWithAdamW([{"params": [weight], "muon": True}], 0.1, (0.9, 0.9))
    assert hardware.describe(device) == me and len(record.speed_tests) == products  # nothing is timed twice
    return precisions, flash, muon.native_bf16, products


@pytest.mark.slow
def test_each_card_is_asked_what_it_can_do(card):
    for model, precision, flash, products in [
        (RTX_30XX, "bf16", True, 0),
        (RTX_20XX, "fp16", False, 8),
        (GTX_1660, "fp32", False, 8),
        (RX_7900, "bf16", True, 8),
        (RX_6800, "fp16", False, 16),
    ]:
        expected = [[precision, precision, "fp32"], [flash, False], precision == "bf16", products]
        assert card.call(found_out, card=model) == [expected], model


def train_and_count_flash(ranks, flags):
    train(ranks, flags)
    return len(record.max_q)


@pytest.mark.slow
def test_a_radeon_and_a_gtx_1660_train_to_the_same_losses(card, model, chats, tmp_path):
    flags = words("--model", model("llama"), "--data", chats, "--max-steps 2 --samples 0 --val-fraction 0 --out")
    for each, precision in ((GTX_1660, "fp32"), (RX_7900, "bf16"), (RX_6800, "fp16")):
        (flash,) = card.call(train_and_count_flash, [*flags, str(tmp_path / precision)], card=each)
        assert (summary(tmp_path / precision)["precision"], bool(flash)) == (precision, each.flash)
        assert column(tmp_path / precision, "loss") == pytest.approx(column(tmp_path / "fp32", "loss"), rel=0.005)


def test_amds_driver_under_wsl_is_not_passed_over_in_silence(pc, capsys):
    pc("cuda")
    assert hardware.pick_device(Config(), 0, 1).type == "cpu" and not capsys.readouterr().out
    (driver := graphics.ROOT / "usr/lib/wsl/drivers/u0407052.inf_amd64_1/B406").mkdir(parents=True)
    (driver / "amdxc64.so").touch()
    assert hardware.pick_device(Config(), 0, 1).type == "cpu" and "AMD's torch for WSL" in capsys.readouterr().out

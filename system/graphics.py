"""The graphics cards that the operating system shows, and the build of torch that runs them.

launch.sh runs this file before anything is installed, so it imports only the standard library. It then prints the
arguments with which pip installs the right torch, one a line, or nothing if PyPI's build is the right one.
"""

import os
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path("/")
REQUIREMENTS = Path(__file__).resolve().parent.parent / "requirements.txt"
NVIDIA, AMD = "NVIDIA", "AMD"
VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

# Indexes at download.pytorch.org. CUDA 13, which PyPI's build has too, needs an RTX 20xx and driver 580 or later.
# CUDA 12.6 runs the older cards and drivers, but not the RTX 50xx. That index and ROCm's end at torch 2.14.
NEW_CUDA, OLD_CUDA, ROCM = "cu130", "cu126", "rocm7.2"
NEW_CUDA_DRIVER = 580
FIRST_MAXWELL = 0x1340  # PCI device numbers grow with the generations, and torch runs nothing before the GTX 750

# AMD's chips. The RX 6400 to 6750 have no code of their own in ROCm, and run that of the RX 6800.
LIKE_RX_6800 = {"gfx1031", "gfx1032", "gfx1034"}
RADEONS = {"gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1200", "gfx1201", *LIKE_RX_6800}
INSTINCTS = {"gfx908", "gfx90a", "gfx942", "gfx950"}
RYZEN_AI = {"gfx1150", "gfx1151"}  # the only integrated graphics that ROCm supports
SUPPORTED = RADEONS | INSTINCTS | RYZEN_AI


def _text(path: Path) -> str:
    with suppress(OSError):  # a container may not read of the cards that it was not given
        return path.read_text()
    return ""


def amd_chips() -> list[str]:
    """Name AMD's chips here, such as gfx1100, in the order in which ROCm numbers them."""
    chips = []
    nodes = ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*") if (ROOT / "dev/kfd").exists() else ()
    for node in sorted(nodes, key=lambda node: int(node.name)):
        facts = dict(re.findall(r"(\w+) (\d+)", _text(node / "properties")))
        version = int(facts.get("gfx_target_version", 0))  # a CPU's node has 0
        if version and (ROOT / f"dev/dri/renderD{facts.get('drm_render_minor')}").exists():
            chips.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return chips


def may_use_amd() -> bool:
    return all(os.access(path, os.R_OK | os.W_OK) for path in (ROOT / "dev/kfd", *ROOT.glob("dev/dri/renderD*")))


def has_nvidia_driver() -> bool:
    """Look for NVIDIA's device files or, under WSL2, which has one for all makers, for the driver's library."""
    return any(ROOT.glob("dev/nvidia[0-9]*")) or (ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()


def has_amd_under_wsl() -> bool:
    return any(ROOT.glob("usr/lib/wsl/drivers/*/**/amdxc64.so"))


def _has_nvidia_card() -> bool:
    """Look for an NVIDIA card under any driver, even nouveau, which comes with Linux and cannot run CUDA."""
    devices = (ROOT / "sys/class/drm" / node.name / "device" for node in ROOT.glob("dev/dri/renderD*"))
    numbers = ([int(_text(device / name) or "0", 16) for name in ("vendor", "device")] for device in devices)
    return any(vendor == 0x10DE and model >= FIRST_MAXWELL for vendor, model in numbers)


def maker() -> str | None:
    """Name the maker of a card here that some build of torch can train on. One build runs one maker's cards."""
    if has_nvidia_driver():
        return NVIDIA
    if SUPPORTED.intersection(amd_chips()):
        return AMD
    return NVIDIA if _has_nvidia_card() else None


def all_are_hidden() -> bool:
    return any(os.environ.get(name) in ("", "-1") for name in VISIBLE)


def set_rocm_defaults() -> None:
    """Set the variables that ROCm reads when it starts, unless the user has set them."""
    chips = amd_chips()
    cards = {str(index): chip for index, chip in enumerate(chips) if chip in RADEONS | INSTINCTS}
    if 0 < len(cards) < len(chips) and os.environ.keys().isdisjoint(VISIBLE):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)  # or a Ryzen's own graphics would get a rank
    if LIKE_RX_6800.intersection(chips) and {*cards.values()} <= {"gfx1030", *LIKE_RX_6800}:  # it holds for all cards
        os.environ.setdefault("HSA_OVERRIDE_GFX_VERSION", "10.3.0")


def _needs_old_cuda() -> bool:
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    cards = [(float(level), int(driver)) for level, driver in re.findall(r"(?m)^(\d+\.\d), (\d+)", listing)]
    old = any(level < 7.5 or driver < NEW_CUDA_DRIVER for level, driver in cards)
    return old and all(level < 10 for level, _ in cards)


def torch_build() -> str:
    return ROCM if maker() == AMD else OLD_CUDA if has_nvidia_driver() and _needs_old_cuda() else NEW_CUDA


def pip_arguments(build: str) -> list[str]:
    """Give pip's arguments for the newest torch of that build that our requirements allow."""
    lines = REQUIREMENTS.read_text().splitlines() if REQUIREMENTS.exists() else metadata.requires("hometrain") or []
    wanted = next(line for line in lines if re.match(r"torch\b", line))
    return [wanted.partition("#")[0].strip(), "--index-url", f"https://download.pytorch.org/whl/{build}"]


if __name__ == "__main__" and (needed := torch_build()) != NEW_CUDA:
    print(*pip_arguments(needed), sep="\n")

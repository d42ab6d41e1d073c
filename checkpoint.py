"""Checkpoints: written whole or not at all, verified before use, and the same whatever wrote them.

Format 1 is a folder checkpoints/step-N/ with
    state.json           the format, the step, the loss scale, the settings and what identifies the run
    part-K.safetensors   model/<parameter> and optimizer/<parameter>/<slot>, for what trains;
                         under other names, a technique's own state
    SHA256SUMS           of the others, as `sha256sum -c` reads it
"""

import json
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from control import Ranks
from errors import Diverged, UserError
from system import checksums, console, storage

FORMAT = 1
SUMS = "SHA256SUMS"
KEEP = 2  # the newest, and one to fall back on
PART_BYTES = 2**27  # a part is gathered in host memory, so this bounds what a save needs


@dataclass(frozen=True)
class Saved:
    """A whole checkpoint. Only rank 0 has its files."""

    path: str
    state: dict[str, Any]


def state(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor]]:
    for name, p in model.named_parameters():
        if p.requires_grad:
            yield f"model/{name}", p.detach()
            for slot, value in optimizer.state.get(p, {}).items():
                yield f"optimizer/{name}/{slot}", value


def load_state(model: nn.Module, optimizer: torch.optim.Optimizer, tensors: Iterable[tuple[str, Tensor]]) -> None:
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    missing = set(params)
    for key, value in tensors:
        kind, name, *slot = key.split("/")
        if kind not in ("model", "optimizer"):
            continue  # a technique's own state, and this run does not use the technique
        if name not in params or (kind == "model" and value.shape != params[name].shape):
            raise UserError(f"the checkpoint's {name} does not fit the model; use the versions in its state.json")
        if kind == "model":
            params[name].detach().copy_(value)
            missing.remove(name)
        else:
            optimizer.state[params[name]][slot[0]] = value.to(params[name].device, copy=True)
    if missing:
        raise UserError(f"the checkpoint has no {min(missing)}; use the library versions in its state.json")


def listed(folder: Path) -> list[Path]:
    """The checkpoints of a run, newest first."""
    found = [path for path in folder.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        # Only a copy is asked of the GPU. While an all-reduce is stuck there, it may be unable to load any kernel.
        part[name] = tensor.cpu().contiguous()
        if not all(bound.isfinite() for bound in part[name].aminmax()):
            raise Diverged(f"{name} is not finite, so it was not saved; lower --lr and run again")
        if (size := size + tensor.nbytes) >= PART_BYTES:
            yield part
            part, size = {}, 0
    if part:
        yield part


def write(folder: Path, facts: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
    write_to(folder / "checkpoints" / f"step-{facts['step']}", facts, tensors)
    for old in listed(folder)[KEEP:]:
        remove(old)


def write_to(final: Path, facts: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
    with storage.folder_aside(final) as aside:
        for number, part in enumerate(parts(tensors)):
            try:
                save_file(part, aside / f"part-{number}.safetensors")
            except SafetensorError as error:  # its word for a full disk
                raise OSError(str(error)) from error
        (aside / "state.json").write_text(json.dumps({"format": FORMAT, **facts}, indent=1), encoding="utf-8")
        checksums.write(aside / SUMS)
        if final.exists():  # the run has gone back to its best weights at this step
            storage.flush_all(aside)  # first, so that the step is without a checkpoint only for a moment
            remove(final)
        storage.publish(aside, final)


def remove(path: Path) -> None:
    """Rename first, so that a kill halfway does not leave what looks like a damaged checkpoint."""
    doomed = storage.aside(path.with_suffix(".old"))  # its successor may be aside under its own name
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def verify(path: Path) -> Saved:
    """Raises ValueError with the damage, if there is any."""
    sums = path / SUMS
    if checksums.failing(sums, ["state.json"]):  # first: a damaged `format` must not pass for a newer one
        raise ValueError(checksums.complaint(sums, "state.json"))
    facts = json.loads((path / "state.json").read_text(encoding="utf-8"))
    if facts["format"] > FORMAT:
        raise UserError(
            f"{path} has checkpoint format {facts['format']}, and this hometrain reads up to {FORMAT}; upgrade it"
        )
    if names := checksums.failing(sums, {*checksums.read(sums), *(p.name for p in path.glob("part-*.safetensors"))}):
        raise ValueError(checksums.complaint(sums, names[0]))
    return Saved(str(path), facts)


def newest_whole(folder: Path) -> Saved | None:
    damage: list[str] = []
    for path in listed(folder):
        try:
            return verify(path)
        except ValueError as error:
            damage.append(f"{path.name}: {error}")
            console.warn(f"{path} is damaged ({error}), and is passed over")
    if damage:
        raise UserError(
            f"no checkpoint in {folder / 'checkpoints'} is whole ({'; '.join(damage)}); "
            "restore one, or start anew with --overwrite"
        )
    return None


def set_aside_after(folder: Path, step: int) -> None:
    """Newer checkpoints than the one resumed are damaged. They stay, under a name that nothing reads."""
    for path in listed(folder):
        if int(path.name.removeprefix("step-")) > step:
            damaged = path.with_suffix(".damaged")
            shutil.rmtree(damaged, ignore_errors=True)
            path.rename(damaged)


def read(path: Path, wanted: Callable[[str], bool] = lambda name: True) -> Iterator[tuple[str, Tensor]]:
    for part in sorted(path.glob("part-*.safetensors")):
        with safe_open(part, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in filter(wanted, file.keys()))


@contextmanager
def transfer(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """Tensors that travel between ranks as they are asked for. Those that the block leaves travel at its end.

    So a rank that writes none of them, or only some, keeps no other rank waiting.
    """
    stream = iter(tensors)
    yield stream
    deque(stream, maxlen=0)


def outline(tensor: Tensor) -> tuple[list[int], str]:
    return list(tensor.shape), str(tensor.dtype).removeprefix("torch.")


def blank(shape: list[int], dtype: str) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype))


def packets(tensor: Tensor) -> Iterable[Tensor]:
    """Its bytes, in pieces that each cross a slow link within --timeout."""
    return tensor.view(-1).view(torch.uint8).split(2**22) if tensor.numel() else ()


def broadcast(
    tensors: Callable[[], Iterator[tuple[str, Tensor]]], ranks: Ranks, source: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """One rank's tensors on every rank, one at a time, so that the PCs need no shared disk."""
    mine = ranks.rank == source
    index = ranks.peers.gather([(name, *outline(tensor)) for name, tensor in tensors()] if mine else None)[source]
    sending = tensors()
    for name, shape, dtype in index:
        tensor = next(sending)[1].contiguous() if mine else blank(shape, dtype)
        for packet in packets(tensor):
            dist.broadcast(packet, src=source, group=ranks.control)
        yield name, tensor

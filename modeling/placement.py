"""Memory for generation: a model is spread over this PC's cards and then the CPU, and the sampler has what is left."""

from typing import Any

import torch
from torch import Tensor

from errors import import_extra
from modeling import four_bits, lora, parts
from modeling.loading import Pretrained
from system import console, hardware, memory

_CPU = torch.device("cpu")
_SHARE = 0.85  # of a card's free memory is for weights, since a conversation's keys and values need the rest


def devices_for(device: str) -> list[torch.device]:
    if cards := hardware.count_cards(device):
        return [torch.device("cuda", index) for index in range(cards)]
    best = "mps" if torch.backends.mps.is_available() else "cpu"
    return [torch.device(best if device == "auto" else device)]


def spare_memory(device: torch.device, budget: int = 0) -> int:
    """Count the bytes that new tensors can take on this device. `budget` limits all that the rank has there."""
    spare, in_use = memory.free_memory(device), 0
    if device.type == "cuda":  # what a training step has freed is still in torch's cache
        in_use = torch.cuda.memory_allocated(device) + memory.OUTSIDE_TORCH
        spare += torch.cuda.memory_reserved(device) - in_use
    elif device.type == "mps":
        spare -= torch.mps.current_allocated_memory()
    else:
        in_use = memory.host_memory_in_use()
    return max(0, min(spare, budget - in_use) if budget else spare)


def widen_on_a_cpu(lm: Any) -> None:
    """Give a model fp32 weights, if it is on the CPU and they fit. Most CPUs are slow with batches in 16 bits."""
    weights = [p for p in lm.parameters() if p.dtype != torch.float32]
    is_plain = all(p.is_cpu and p.is_floating_point() for p in weights)
    if is_plain and 4 * sum(p.numel() for p in weights) < spare_memory(_CPU) / 2:
        lm.float()


def _places(sizes: list[int], free: dict[torch.device, int]) -> list[torch.device]:
    """Choose a device for each size in turn. Cards are filled from the roomiest down, and the CPU has the rest."""

    def filled(share: float) -> list[torch.device]:
        places: list[torch.device] = []
        for card in sorted(free, key=lambda card: -free[card]):
            room = share * free[card]
            while len(places) < len(sizes) and (room := room - sizes[len(places)]) >= 0:
                places.append(card)
        return places + [_CPU] * (len(sizes) - len(places))

    usual, tight = filled(_SHARE), filled(1)
    return tight if _CPU in usual and _CPU not in tight else usual  # full cards are better than a slow CPU


def _note_places(places: list[torch.device]) -> None:
    counts = [f"{console.plural(places[1:].count(place), 'block')} on {place}" for place in dict.fromkeys(places)]
    console.aside(", ".join(counts) + (", which is slow; the cards have no more free memory" if _CPU in places else ""))


def spread(lm: Any, device: str, base: Pretrained | None = None) -> Any:
    """Put the model on the devices. `base` fills its placeholders there, so the host never holds it whole."""
    blocks, devices, to_pack = parts.blocks(lm), devices_for(device), base.to_pack if base else set()
    in_blocks = {*blocks.parameters(), *blocks.buffers()}
    outside: list[Tensor] = [p for p in lm.parameters() if p not in in_blocks]  # the embedding and the head
    groups = [outside]
    groups += [list(block.parameters()) for block in blocks]
    places = devices[:1] * len(groups)
    if devices[0].type == "cuda":
        torch.cuda.empty_cache()
        sizes = [int(sum(p.numel() * four_bits.BYTES if p in to_pack else p.nbytes for p in each)) for each in groups]
        # A block's 4-bit weights are unpacked for their products, and peft copies a table that has trained rows.
        unpacked = max((sum(p.nbytes for p in each if p in to_pack) for each in groups), default=0)
        copied = max((layer.base_layer.weight.nbytes for layer in lora.row_layers(lm)), default=0)
        spare = memory.OUTSIDE_TORCH + max(unpacked, copied)
        places = _places(sizes, {card: torch.cuda.mem_get_info(card)[0] - spare for card in devices})
        if len(set(places)) > 1 or _CPU in places:
            _note_places(places)
    if base:
        for group, place in zip(groups, places, strict=True):
            base.fill(group, place)
        four_bits.unpack_experts_in_forward(lm, kept_for_backward=True)
    if len(set(places)) == 1:
        return lm.to(places[0]).eval()

    hooks = import_extra("accelerate.hooks", "a model that is too large for one card")
    in_blocks = {*blocks.parameters(), *blocks.buffers()}  # packing has replaced some
    for tensor in {*lm.parameters(), *lm.buffers()} - in_blocks:
        tensor.data = tensor.data.to(places[0])
    for block, place in zip(blocks, places[1:], strict=True):
        block.to(place)
        if place != places[0]:
            # dispatch_model would stream the CPU's blocks through a card, which 4-bit layers do not allow.
            hook = hooks.AlignDevicesHook(place, io_same_device=True, skip_keys=lm._skip_keys_device_placement)
            hooks.add_hook_to_module(block, hook)
    return lm.eval()

"""transformers' cache, with what continuous batching needs: rows that are copied, dropped and joined.

Rows are padded on the left and have no gaps, so sliding windows and ALiBi count tokens as they do for a single row.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

SPARE = 64  # columns that are allocated ahead, and so the tokens that one CUDA graph lasts
# The layers whose whole state is keys, values, convolution states and recurrent states.
_KNOWN = {"_AppendingLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"}
_KNOWN |= {"LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"}


def arguments(lm: Any) -> set[str]:
    """Name the arguments of the model's forward, with those that a subclass passes on unnamed."""
    bare = lm.get_base_model() if hasattr(lm, "get_base_model") else lm
    forwards = [vars(kind)["forward"] for kind in type(bare).__mro__ if "forward" in vars(kind)]
    return {name for forward in forwards for name in inspect.signature(forward).parameters}


def cache_argument(lm: Any) -> str:
    """Name the argument by which the model takes a cache, if it does. That differs between families and versions."""
    known = arguments(lm)
    return next((name for name in ("cache", "past_key_values", "cache_params", "state") if name in known), "")


def _stacked(parts: Sequence[Tensor], columns: int, spare: int) -> Tensor:
    """Put keys or values of any lengths below one another, aligned on the right, with `spare` columns to grow into."""
    _, heads, _, size = parts[0].shape
    whole = parts[0].new_zeros(sum(map(len, parts)), heads, columns + spare, size)[:, :, :columns]
    for rows, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        rows[:, :, columns - part.shape[2] :] = part
    return whole


class _AppendingLayer(DynamicLayer):
    """Writes new keys and values into spare columns. DynamicLayer would copy all the old ones at every token."""

    keys: Tensor
    values: Tensor
    spare = 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:  # under autocast, rotary embeddings leave the keys in fp32
            self.lazy_initialization(key_states, value_states)
            self.keys, self.values = key_states[:, :, :0].to(value_states.dtype), value_states[:, :, :0]
        count = key_states.shape[2]
        if count > self.spare:
            self.make_room(count + SPARE)
        self.keys, self.values = self.with_columns(count)
        self.keys[:, :, -count:], self.values[:, :, -count:] = key_states, value_states
        self.spare -= count
        return self.keys, self.values

    def make_room(self, spare: int) -> None:
        self.keys, self.values = (_stacked([old], old.shape[2], spare) for old in (self.keys, self.values))
        self.spare = spare

    def with_columns(self, more: int) -> list[Tensor]:
        """View the keys and the values with that many of the spare columns."""
        both = self.keys, self.values
        return [x.as_strided((*x.shape[:2], x.shape[2] + more, x.shape[3]), x.stride()) for x in both]


class _FixedLayer(DynamicLayer):
    """All the columns of an _AppendingLayer. A tensor says which of them is written, so that a CUDA graph can do it."""

    def __init__(self, layer: _AppendingLayer, column: Tensor) -> None:
        super().__init__()
        self.keys, self.values = layer.with_columns(layer.spare)
        self.column, self.is_initialized = column, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.column, key_states.to(self.keys.dtype))
        return self.keys, self.values.index_copy_(2, self.column, value_states)


def _slots(layer: Any) -> list[tuple[dict[Any, Tensor], Any]]:
    """Find a layer's tensors, each as the dictionary that holds it and its key there."""
    slots: list[tuple[dict[Any, Tensor], Any]] = [(vars(layer), "keys"), (vars(layer), "values")]
    for name in ("conv_states", "recurrent_states"):
        slots += [(getattr(layer, name), number) for number in getattr(layer, name, ())]
    return [(holder, key) for holder, key in slots if isinstance(holder.get(key), Tensor)]


def _grows(key: Any) -> bool:
    """Tell whether a slot has a column for each token, as keys and values do. A mixer's states have a fixed size."""
    return key in ("keys", "values")


class Cache(DynamicCache):
    # If this is set, transformers builds the mask without first reading from the card whether any row has padding.
    is_compileable = False

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.layers: list[Any] = [_AppendingLayer() if type(each) is DynamicLayer else each for each in self.layers]

    @property
    def has_plain_rows(self) -> bool:
        """Whether every layer is of a known kind, so that its rows can be copied, dropped and joined."""
        return bool(self.layers) and all(type(layer).__name__ in _KNOWN for layer in self.layers)

    @property
    def has_attention(self) -> bool:
        return any(isinstance(layer, DynamicLayer) for layer in self.layers)

    @property
    def only_appends(self) -> bool:
        """Whether every layer has plain attention, with no window and no recurrent state."""
        return all(isinstance(layer, _AppendingLayer) and layer.is_initialized for layer in self.layers)

    @property
    def spare(self) -> int:
        return int(self.layers[0].spare)

    def fixed(self, column: Tensor) -> "Cache":
        """Make a cache on this one's memory, with SPARE more columns. Call `advance` after each pass through it."""
        for layer in self.layers:
            if layer.spare != SPARE:
                layer.make_room(SPARE)
        made = copy.copy(self)
        made.layers = [_FixedLayer(layer, column) for layer in self.layers]
        return made

    def advance(self) -> None:
        for layer in self.layers:
            layer.keys, layer.values = layer.with_columns(1)
            layer.spare -= 1

    def _all_slots(self) -> Iterator[tuple[dict[Any, Tensor], Any]]:
        return (slot for layer in self.layers for slot in _slots(layer))

    def sizes(self) -> tuple[int, int]:
        """Count the bytes that each token of a row takes, and the bytes of a row's recurrent states."""
        found = [(_grows(key), holder[key][0]) for holder, key in self._all_slots()]
        by_token = sum(row.nbytes // row.shape[1] for grows, row in found if grows)
        return by_token, sum(row.nbytes for grows, row in found if not grows)

    def copy_of(self, rows: Tensor) -> "Cache":
        """Make a new cache of these rows, which may repeat."""
        tensors = [holder[key] for holder, key in self._all_slots()]
        made = copy.deepcopy(self, {id(each): each.index_select(0, rows.to(each.device)) for each in tensors})
        for layer in made.layers:
            layer.spare = 0
        return made

    def shrink(self, holes: Tensor, movers: Tensor, count: int, width: int) -> None:
        """Move the rows `movers` into `holes`, and keep the first `count` rows and their last `width` tokens."""
        for holder, key in self._all_slots():
            tensor = holder[key][:, :, -width:] if _grows(key) else holder[key]
            if len(holes):
                tensor.index_copy_(0, holes.to(tensor.device), tensor.index_select(0, movers.to(tensor.device)))
            holder[key] = tensor[:count]
        self._set_width(width)

    def take_in(self, others: Sequence["Cache"], width: int) -> None:
        """Add the rows of other caches, which are emptied layer by layer. `width` is the longest row's length."""
        for layers in zip(self.layers, *(other.layers for other in others), strict=True):
            layers[0].spare = spare = SPARE * isinstance(layers[0], _AppendingLayer)
            for slots in zip(*map(_slots, layers), strict=True):
                parts = [holder.pop(key) for holder, key in slots]
                holder, key = slots[0]
                if _grows(key):
                    holder[key] = _stacked(parts, max(part.shape[2] for part in parts), spare)
                else:
                    holder[key] = torch.cat(parts)
        self._set_width(width)

    def _set_width(self, width: int) -> None:
        for layer in self.layers:
            if getattr(layer, "is_sliding", False):  # it holds only the window, and counts the rest
                layer.cumulative_length = width

    def fill_absent_layers(self, tokens: Tensor) -> None:
        """Count these tokens in the layers of other pipeline stages too, since the masks are sized by the first."""
        nothing = torch.zeros(len(tokens), 1, tokens.shape[1], 1, device=tokens.device)
        for layer in self.layers:
            if isinstance(layer, DynamicLayer) and (layer.keys is None or layer.keys.shape[3] == 1):
                layer.update(nothing, nothing)

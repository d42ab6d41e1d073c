"""Tokens that the model has yet to learn: those that its embedding lacks, and those that it was never trained on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import ModelSpec
from modeling import files
from modeling.derived import Derived
from modeling.loading import Pretrained
from reading.adapters import adapter_settings

ALIKE, FAINT = 0.999, 0.01  # the cosine of two rows that never moved apart, and a norm over the usual one


def rows_needed(spec: ModelSpec, tokenizer: Any, largest_id: int) -> int:
    """Count the rows that the embedding needs. A tokenizer's tokens beyond its own model's count only once used."""
    listed = adapter_settings(spec.model).get("trainable_token_indices") or []
    in_adapter = [row for rows in listed.values() for row in rows] if isinstance(listed, dict) else listed
    chosen = tokenizer.get_vocab().values() if spec.tokenizer or spec.add_tokens else ()
    return int(max([largest_id, *in_adapter, *chosen])) + 1


def grow(config: Any, rows: int) -> None:
    """Raise the config's vocabulary size. loading.py gives the new rows their first values."""
    text = config.get_text_config()
    if getattr(text, "vocab_size_per_layer_input", None) == text.vocab_size:
        text.vocab_size_per_layer_input = rows
    text.vocab_size = rows


def special_in(tokenizer: Any, ids: Any) -> set[int]:
    """Find the tokenizer's added tokens that are among these ids or, with no ids, in its chat template."""
    added = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
    if ids is None:
        return {number for number, text in added.items() if text in str(tokenizer.chat_template)}
    wanted, step = np.array(list(added)), 2**22
    return {int(n) for start in range(0, len(ids), step) for n in np.intersect1d(ids[start : start + step], wanted)}


def is_at_hand(name: str, revision: str | None = None, config: Any = None) -> bool:
    return files.are_at_hand(name, getattr(config, "transformers_weights", None), revision)


def untrained(spec: ModelSpec, config: Any, candidates: Iterable[int]) -> set[int]:
    """Find the tokens that pre-training never saw. They all got the same updates, so their rows are alike or near 0."""
    if not (ids := sorted(candidates)):
        return set()
    base = Pretrained(spec, config, torch.float32, Derived())
    tables = dict.fromkeys(layer.weight for layer in (base.lm.get_input_embeddings(), base.lm.get_output_embeddings()))
    return {number for table in tables for number in blank_rows(base.files.read(base.name_of[table]), ids)}


def blank_rows(table: Tensor, ids: list[int]) -> list[int]:
    ids = [number for number in ids if number < len(table)]
    rows, twins, norms = F.normalize(table[ids].float()), torch.zeros(len(ids)), []
    for part in table.split(4096):
        twins += (rows @ F.normalize(part.float()).T >= ALIKE).sum(1)
        norms.append(part.float().norm(dim=1))
    norm = torch.cat(norms)
    blank = (twins > 1) | (norm[ids] <= FAINT * norm.median())  # each row is its own twin
    return [number for number, is_blank in zip(ids, blank.tolist(), strict=True) if is_blank]

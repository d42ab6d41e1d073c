"""Where Ollama runs a family with code of its own, and not with llama.cpp's, that code differs in a few things."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from converting import families, writing
from converting.vocabulary import NORMAL, USER_DEFINED
from tokenizing.published import spelt_in_bytes

OLLAMA_ASSUMES = {"qwen3": ("qwen2",), "gemma3": ("pieces", "letters")}  # the families, and their kinds of tokenizer
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def difference(architecture: str, kind: str, settings: dict[str, Any]) -> str:
    """Why Ollama would run this model otherwise than it was trained, if it would."""
    if kind not in OLLAMA_ASSUMES.get(architecture, [kind]):
        return f"splits text for any {architecture} model by that family's rules"
    if architecture in OLLAMA_ASSUMES and settings.get(f"{architecture}.rope.scaling.type") == "yarn":
        return f"has another YaRN for {architecture} models than training had"
    return ""


def takes_adapter(file: Path) -> bool:
    """Whether Ollama can put this adapter on its base. Only the families that it leaves to llama.cpp take one."""
    architecture = writing.library().GGUFReader(file).fields["general.architecture"].contents()
    return architecture in set(families.ARCHITECTURES.values()) - set(OLLAMA_ASSUMES)


def add_spelt_twins(settings: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Ollama's Qwen 3 finds an added token in a prompt by its letters, but prints it as if they stood for bytes.

    So one that is not ASCII keeps its id for prompts, and replies use a twin that is spelt in bytes.
    """
    tokens, kinds = settings["tokenizer.ggml.tokens"], settings["tokenizer.ggml.token_type"]
    added = [number for number, kind in enumerate(kinds) if kind == USER_DEFINED and not tokens[number].isascii()]
    known = set(tokens)
    twins = {n: spelt for n in added if (spelt := spelt_in_bytes(tokens[n])) not in known}
    if not twins:
        return
    tokens += twins.values()
    kinds += [NORMAL] * len(twins)
    embedding, head, old = weights[_EMBEDDING], weights.get(_HEAD, weights[_EMBEDDING]), list(twins)
    weights[_EMBEDDING], weights[_HEAD] = (torch.cat([table, table[old]]) for table in (embedding, head))
    weights[_HEAD][old] = head.mean(0)  # its logit is then the mean one, so it is all but never chosen

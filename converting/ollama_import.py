"""Ollama's own import of safetensors, for a family that families.py lacks.

Ollama lays out the weights. Its account of the tokenizer is replaced by ours, since it takes any tokenizer.json for
GPT-2's kind, and leaves out BOS.
"""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from converting import servers, source, vocabulary, writing
from converting.modelfile import Chatting
from converting.source import Unsupported
from converting.vocabulary import Vocabulary
from errors import UserError, first_line
from system import console
from system.checksums import sha256

NAME = "imported"
QUANTIZATIONS = {"f16": "", "q8_0": "q8_0", "q4_k_m": "q4_K_M"}
PER_LAYER = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def write(target: Path, kind: str, folder: Path, family: str, chat: Chatting) -> Vocabulary:
    """Have Ollama write the .gguf file. It raises Unsupported if this Ollama cannot import the family."""
    if family not in transformers.CONFIG_MAPPING:
        raise Unsupported(f"a {family} model")
    writing.library()
    rows = source.load_config(folder).get_text_config().vocab_size
    weights = source.weight_files(folder)
    console.row(kind, f"Ollama is importing this {family} model")
    try:
        with servers.ollama(target.parent) as server:
            imported = _import(server, folder, weights, family, kind, target.with_name("config.json"))
            try:
                words = vocabulary.describe(chat.tokenizer, rows, chat.stops, chat.example)
            except Unsupported:  # Ollama may know the family's own rules for splitting text; the check will show
                words = vocabulary.ends_only(chat.tokenizer, chat.stops, chat.example)
            template = {"tokenizer.chat_template": chat.jinja(words.lead)} if chat.layout else {}
            _copy(imported, target, words.settings | template)
    except (OSError, ValueError) as error:  # the second is for a file that is not valid
        raise UserError(
            f"Ollama failed to import {folder} ({first_line(error)}); "
            "check the free disk space, try another --type, update Ollama, or give --llama-cpp a clone of llama.cpp"
        ) from None
    return words


def _import(server: servers.Server, folder: Path, weights: list[Path], family: str, kind: str, config: Path) -> Path:
    """Return the file that Ollama has made. `config` is a place for the config.json that it is given."""
    sent = [*weights, *folder.glob("*token*.json"), *folder.glob("tokenizer.model"), *folder.glob("*_config.json")]
    files = {file.name: _upload(server, file) for file in dict.fromkeys(sent)}
    stated = _with_old_keys(source.read_json(folder / "config.json"))
    # Ollama knows some text models, such as Qwen3.5's, only by the name of the class that also has a vision tower.
    with_tower = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family.removesuffix("_text"))
    for name in filter(None, [*stated.get("architectures", []), with_tower]):
        config.write_text(json.dumps(stated | {"architectures": [name]}), encoding="utf-8")
        files["config.json"] = _upload(server, config)
        try:
            server.ask("api/create", model=NAME, files=files, quantize=QUANTIZATIONS[kind], stream=False)
        except OSError as error:
            if "unsupported architecture" not in str(error):
                raise
        else:
            return Path(re.findall(r"(?m)^FROM (.+)", server.ask("api/show", model=NAME)["modelfile"])[0])
    raise Unsupported(f"a {family} model, which this Ollama cannot import,")


def _upload(server: servers.Server, file: Path) -> str:
    digest = f"sha256:{sha256(file)}"
    with open(file, "rb") as content:
        server.send("POST", f"api/blobs/{digest}", content)
    return digest


def _with_old_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Add the old keys of settings that transformers 5 has moved. Without them Ollama silently takes a default."""
    if text := config.get("text_config"):
        config = config | {"text_config": _with_old_keys(text)}
    rope = config.get("rope_parameters") or {}
    old = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if (scaling := rope.get("rope_type", "default")) != "default":
        old["rope_scaling"] = rope | {"type": scaling}
    for layer in (config.get("per_layer_config") or {}).values():  # Gemma 4's layers of full attention
        old |= {name: layer[key] for key, name in PER_LAYER.items() if key in layer}
    return old | config


def _copy(imported: Path, target: Path, settings: dict[str, Any]) -> None:
    """Copy Ollama's file, with `settings` in place of its own."""
    reader = writing.library().GGUFReader(imported)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.") and key not in settings}
    with closing(writing.library().GGUFWriter(target, fields.pop("general.architecture").contents())) as writer:
        for key, field in fields.items():
            if (value := field.contents()) != []:  # the library writes no empty list
                writer.add_key_value(key, value, *field.types)
        writing.add_settings(writer, settings)
        # Ollama gives a Phi-3 that does not scale positions two empty tensors, and then fails to load them.
        tensors = [tensor for tensor in reader.tensors if tensor.n_elements]
        for tensor in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()

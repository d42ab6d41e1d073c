"""The .gguf file, a tensor at a time, by llama.cpp's own `gguf` package and `llama-quantize`."""

import math
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from converting import families
from errors import UserError, import_extra
from system import console

CHUNK = 2**18  # numbers converted at a time: quantizing makes several copies of them
F16_MAX = 65504


def library() -> Any:
    return import_extra("gguf", "writing a .gguf file")


def find_quantizer() -> str:
    if found := shutil.which("llama-quantize"):
        return found
    raise UserError("--type q4_k_m needs llama-quantize on the PATH; install llama.cpp, or choose --type q8_0")


def quantize(program: str, source: Path, target: Path, kind: str) -> None:
    command = [program, str(source.absolute()), str(target.absolute()), kind.upper()]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        said = [line.strip() for line in done.stdout.splitlines() if line.strip()]
        reason = next((line for line in said if "failed" in line), said[-1] if said else f"status {done.returncode}")
        raise UserError(f"llama-quantize failed ({reason[:300]}); check the free disk space, or choose --type q8_0")


def stored_as(name: str, shape: torch.Size, kind: str) -> Any:
    """Choose a tensor's type. Vectors and GPT-2's positions must have 32 bits, and q8_0 needs blocks of 32."""
    types = library().GGMLQuantizationType
    if len(shape) == 1 or name == "position_embd.weight":
        return types.F32
    return types.Q8_0 if kind == "q8_0" and shape[-1] % 32 == 0 else types.F16


def encoded(name: str, weight: Tensor, stored: Any) -> np.ndarray:
    gguf, rows = library(), torch.atleast_2d(weight)
    result = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, stored), np.uint8)
    step = max(1, CHUNK // rows.shape[1])
    for start in range(0, len(rows), step):
        part = rows[start : start + step].float().contiguous().numpy()
        if not np.abs(part).max() <= F16_MAX:
            raise UserError(f"{name} has numbers that are NaN or too large for 16 bits; train again with a lower --lr")
        result[start : start + step] = gguf.quantize(part, stored).view(np.uint8)
    return result


def add_settings(writer: Any, settings: dict[str, Any]) -> None:
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array, bytes: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](key, value)


def write(path: Path, kind: str, text: Any, settings: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Write the .gguf file. `kind` is f16 or q8_0, and `text` is the text model's config."""
    gguf, architecture = library(), families.ARCHITECTURES[text.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], text.num_hidden_layers)
    weights = {names.get_name(name, (".weight", ".bias")): weight for name, weight in weights.items()}
    weights |= families.extra_weights(text)
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        add_settings(writer, settings)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

        total = 0
        for name, weight in weights.items():  # the header lists them all before the first is written
            shape = families.rearranged(architecture, text, name, weight.to("meta")).shape
            stored = stored_as(name, shape, kind)
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, stored))
            writer.add_tensor_info(name, shape, np.float32, size, stored)
            total += size
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with console.byte_progress(kind, total) as advance:
            for name, weight in weights.items():
                weight = families.rearranged(architecture, text, name, weight)
                data = encoded(name, weight, stored_as(name, weight.shape, kind))
                writer.write_tensor_data(data)
                advance(data.nbytes)
                del data  # or two would be held at once

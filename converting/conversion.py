"""A conversion from start to end: choose a converter, write the .gguf file and the Modelfile, and check them."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from filelock import FileLock

from config import ModelSpec
from converting import (
    adapter,
    checking,
    families,
    for_ollama,
    modelfile,
    ollama_import,
    source,
    upstream,
    vocabulary,
    writing,
)
from converting.modelfile import Chatting
from converting.places import Places, locate, locate_adapter, locate_in_place_of
from converting.source import Unsupported
from errors import UserError, first_line
from reading.sources import SAMPLES
from run_files import exports, origin, stored_run
from running import export
from system import console, storage
from system.console import command
from tokenizing.template import opening


@dataclass(frozen=True)
class _Converter:
    write: Callable[[str, Path], None]  # it takes f16 or q8_0, and the file
    bos: str  # what the programs put in front of every prompt
    lead: str = ""  # what the template must put there


def convert(places: Places, kind: str, checkout: Path | None, held_out: str | None, check: bool) -> list[str]:
    """Write both files, and return the commands that run them."""
    stated = source.read_json(places.model / "config.json")
    family = str(stated.get("model_type"))
    context = int(stated.get("max_position_embeddings") or stated.get("n_positions") or checking.ROW)
    chat = modelfile.load_chatting(places.model, context)
    try:
        if family not in families.ARCHITECTURES and not checkout:
            return _by_ollama(places, family, kind, chat, check)
        converter = _our_own(places.model, family, chat)
    except Unsupported as what:
        script = upstream.find(upstream.MODEL, checkout, what)
        template = chat.jinja() if chat.layout else None
        converter = _Converter(partial(upstream.run_on_model, script, places.model, template), _bos(chat))

    quantizer = writing.find_quantizer() if kind == "q4_k_m" else None
    file, samples = places.file(kind), checking.samples(places.model)
    with _writing_in(places.out) as aside:

        def in_16_bits() -> Path:
            if not (aside / "f16.gguf").exists():
                converter.write("f16", aside / "f16.gguf")
            return aside / "f16.gguf"

        if quantizer:
            whole = in_16_bits()
            console.row(kind, "llama-quantize is at work")
            writing.quantize(quantizer, whole, aside / file.name, kind)
        else:
            converter.write(kind, aside / file.name)
        storage.publish(aside / file.name, file)
        _write_modelfile(places.out / "Modelfile", chat.modelfile(file.name, converter.bos, converter.lead))
        if check:
            checking.compare_prompts(file, chat.tokenizer, list(samples), converter.lead)
        if check and kind != "f16":
            sampled = "\n\n".join(prompt + "\n" * bool(chat.layout) + rest for prompt, rest in samples.items() if rest)
            checking.show_what_was_lost(file, in_16_bits, chat.tokenizer, held_out or sampled, context)
    console.row("wrote", f"{file} ({console.size(file.stat().st_size)}) and its Modelfile; run it with one of:")
    return _commands(places, chat, ["-m", file])


def _by_ollama(places: Places, family: str, kind: str, chat: Chatting, check: bool) -> list[str]:
    """Convert with Ollama's import. It can go wrong silently, so the files are named only after the check."""
    if not shutil.which("ollama"):
        raise Unsupported(f"with no ollama on the PATH, a {family} model")
    file = places.file(kind)
    # In 4 bits, rounding moves a reply as far as a wrong import does, so the check takes an import in 8.
    first = "q8_0" if check and kind == "q4_k_m" else kind
    with _writing_in(places.out) as aside:
        words = ollama_import.write(aside / file.name, first, places.model, family, chat)
        modelfile = chat.modelfile(file.name, words.bos, words.lead)
        if check:
            (aside / "Modelfile").write_text(modelfile, encoding="utf-8")
            checking.compare_replies(aside / "Modelfile", places.model, chat, words)
        if first != kind:
            ollama_import.write(aside / file.name, kind, places.model, family, chat)
        storage.publish(aside / file.name, file)
        _write_modelfile(places.out / "Modelfile", modelfile)
    console.row("wrote", f"{file} ({console.size(file.stat().st_size)}) and its Modelfile, for Ollama; run it with:")
    _, in_ollama = _commands(places, chat, [])
    return [in_ollama]


def _our_own(folder: Path, family: str, chat: Chatting) -> _Converter:
    if family not in families.ARCHITECTURES:
        raise Unsupported(f"a {family} model")
    writing.library()
    architecture, whole = families.ARCHITECTURES[family], source.load_config(folder)
    text = whole.get_text_config()
    settings, weights = families.settings(architecture, text), source.load_weights(folder, whole)
    words = vocabulary.describe(chat.tokenizer, text.vocab_size, chat.stops, chat.example)
    settings |= words.settings
    if chat.layout:
        settings["tokenizer.chat_template"] = chat.jinja(words.lead)
    for_ollama.warn_of_differences(architecture, words.kind, settings)
    if (architecture, words.kind) == ("qwen3", "qwen2"):
        for_ollama.add_spelt_twins(settings, weights)
    if (context := settings[f"{architecture}.context_length"]) < text.max_position_embeddings:
        console.row("context", f"{context:,} tokens, the model's sliding window, which the programs cannot slide")
    if hasattr(whole, "vision_config"):
        console.row("vision", "the tower is left out, so the result reads text only")
    return _Converter(lambda kind, file: writing.write(file, kind, text, settings, weights), words.bos, words.lead)


def convert_adapter(places: Places, base: str | None, checkout: Path | None, base_model: str | None) -> list[str]:
    settings = adapter.read_settings(places.model)
    spec = ModelSpec(model=str(places.model), base_model=base_model)
    # A base on the Hub is known by its revision, so its weights need not be downloaded.
    spec = origin.with_base(spec, reads=bool(base_model) or not spec.revision(spec.base))
    name = spec.base
    try:
        whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, revision=spec.revision(name))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{places.model} needs the config.json of its base, {name} ({first_line(error)}); "
            "if it has moved, give --base-model with its new folder"
        ) from None
    text = whole.get_text_config()
    chat = modelfile.load_chatting(places.model, getattr(text, "max_position_embeddings", None), name)
    base_file = Path(base).resolve() if base and base.endswith(".gguf") else None

    file, template = places.file("f32"), places.out / "chat_template.jinja"
    with _writing_in(places.out) as aside:
        try:
            adapter.write(aside / file.name, places.model, settings, text)
        except Unsupported as what:
            script, local = upstream.find(upstream.ADAPTER, checkout, what), ["--base", name] * Path(name).is_dir()
            upstream.run(script, places.model, "f32", aside / file.name, *local)
        storage.publish(aside / file.name, file)
        rest = chat.modelfile(file.name, _bos(chat)).partition("\n")[2]
        _write_modelfile(places.out / "Modelfile", f"FROM {base_file or base or 'BASE'}\nADAPTER ./{file.name}\n{rest}")
        if chat.layout:
            storage.write_text(template, chat.jinja())
    console.row("wrote", f"{file} ({console.size(file.stat().st_size)}) and its Modelfile, for the base {name}")
    flags = ["-m", base_file or "BASE.gguf", "--lora", file, *["--chat-template-file", template] * bool(chat.layout)]
    in_llama_cpp, in_ollama = _commands(places, chat, flags)
    if not for_ollama.takes_adapter(file):
        console.warn(f"Ollama may take no adapter on a {text.model_type} model; for Ollama, drop --adapter")
    elif base:
        return [in_llama_cpp, in_ollama] if base_file else [in_ollama]
    else:
        console.row("base", "for Ollama, put its name after FROM in the Modelfile, or give --base")
    return [in_llama_cpp]


def _bos(chat: Chatting) -> str:
    """In a file that llama.cpp's converter wrote, BOS is added wherever the tokenizer adds it."""
    return "".join(chat.tokenizer.convert_ids_to_tokens(opening(chat.tokenizer)))


@contextmanager
def _writing_in(out: Path) -> Iterator[Path]:
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock", timeout=0), storage.folder_aside(out / "writing") as aside:
        yield aside


def _commands(places: Places, chat: Chatting, flags: list[Any]) -> list[str]:
    create = command("ollama", "create", places.in_ollama, "-f", places.out / "Modelfile")
    if chat.layout:
        return [command("llama-cli", *flags, "--jinja"), f"{create} && {command('ollama', 'run', places.in_ollama)}"]
    prompt = "Once upon a time"
    return [
        command("llama-completion", *flags, "-n", chat.reply, "-p", prompt),
        f"{create} && {command('ollama', 'run', places.in_ollama, prompt)}",
    ]


def _write_modelfile(path: Path, text: str) -> None:
    """Write the Modelfile. An old one that differs in more than its FROM line may be the user's, and is kept."""
    if path.exists() and path.read_text(encoding="utf-8", errors="replace").splitlines()[1:] != text.splitlines()[1:]:
        kept = path.with_suffix(".old")
        path.replace(kept)
        console.warn(f"the Modelfile that was there is now {kept}")
    storage.write_text(path, text)


@contextmanager
def newest_step(run: Path, as_adapter: bool, base_model: str | None) -> Iterator[Places]:
    """What to convert. If the run's checkpoint is ahead of its export, that is exported for as long as it takes."""
    if not (saved := stored_run.newer_checkpoint(run)):
        places = locate_adapter(run) if as_adapter else locate(run)
        exports.check(places.model)
        if steps := exports.behind_its_run(places.model):
            console.warn(f"{places.model} is of step {steps[0]}; for step {steps[1]}, name the run's own folder")
        yield places
        return
    console.row("model", f"{saved}, since the run has not exported that step")
    (run / "gguf").mkdir(exist_ok=True)
    with FileLock(run / "gguf" / ".export.lock", timeout=0), storage.folder_aside(run / "gguf" / "export") as aside:
        export.export_checkpoint(saved, aside, merges=not as_adapter, base_model=base_model)
        if (run / SAMPLES).exists():  # the check takes its prompts from beside the model
            shutil.copyfile(run / SAMPLES, aside / SAMPLES)
        yield locate_in_place_of(run, aside, as_adapter)

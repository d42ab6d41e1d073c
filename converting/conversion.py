"""A conversion from start to end: choose a converter, write the .gguf file and the Modelfile, and check them."""

import hashlib
import os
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
from converting.checking import LLAMA_CPP, OLLAMA, PROGRAMS, SKIP, Faults
from converting.modelfile import Chatting
from converting.places import Places, locate, locate_adapter, locate_in_place_of
from converting.source import Unsupported
from converting.vocabulary import Vocabulary
from errors import UserError, first_line
from reading.sources import SAMPLES
from run_files import exports, origin, stored_run
from running import export
from system import console, storage
from system.console import command
from tokenizing.template import opening_text

MODELFILE = "Modelfile"


@dataclass(frozen=True)
class _Converter:
    write: Callable[[str, Path], None]  # it takes f16 or q8_0, and the file
    words: Vocabulary
    difference_in_ollama: str = ""


def convert(places: Places, kind: str, checkout: Path | None, held_out: str | None, check: bool) -> list[str]:
    """Write both files, and return a command for each program that answers as the trained model does."""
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
        # llama.cpp's converter has BOS added wherever the tokenizer adds it.
        words = Vocabulary({}, kind="", bos=opening_text(chat.tokenizer), lead="")
        converter = _Converter(partial(upstream.run_on_model, script, places.model, template), words)

    quantizer = writing.find_quantizer() if kind == "q4_k_m" else None
    file, samples, words = places.file(kind), checking.samples(places.model), converter.words
    difference = converter.difference_in_ollama or chat.difference_in_ollama
    faults = {OLLAMA: difference} if difference else {}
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
        if check:
            faults |= checking.compare_prompts(aside / file.name, chat.tokenizer, list(samples), words)
            _refuse_if_none_is_left(places, faults)
        storage.publish(aside / file.name, file)
        start = f"FROM ./{file.name}"
        _write_modelfile(places.out, None if OLLAMA in faults else chat.modelfile(start, words.bos, words.lead))
        if check and kind != "f16" and LLAMA_CPP not in faults:
            sampled = "\n\n".join(prompt + "\n" * bool(chat.layout) + rest for prompt, rest in samples.items() if rest)
            checking.show_what_was_lost(file, in_16_bits, chat.tokenizer, held_out or sampled, context)
    return _commands(places, chat, file, ["-m", file], faults)


def _refuse_if_none_is_left(places: Places, faults: Faults) -> None:
    if len(faults) == len(PROGRAMS):
        why = ", and ".join(f"{name} {fault}" for name, fault in faults.items())
        if faults[LLAMA_CPP] == faults[OLLAMA]:
            why = f"llama.cpp, like Ollama, {faults[OLLAMA]}"
        raise UserError(
            f"{places.model} would answer wrongly: {why}; use generate.py or update the programs, or {SKIP}"
        )


def _by_ollama(places: Places, family: str, kind: str, chat: Chatting, check: bool) -> list[str]:
    """Convert with Ollama's import. It can go wrong silently, so the files are named only after the check."""
    if not shutil.which("ollama"):
        raise Unsupported(f"with no ollama on the PATH, a {family} model")
    if check and chat.difference_in_ollama:
        raise Unsupported(f"a {family} model, of which Ollama {chat.difference_in_ollama},")
    file = places.file(kind)
    # In 4 bits, rounding moves a reply as far as a wrong import does, so the check takes an import in 8.
    first = "q8_0" if check and kind == "q4_k_m" else kind
    with _writing_in(places.out) as aside:
        words = ollama_import.write(aside / file.name, first, places.model, family, chat)
        contents = chat.modelfile(f"FROM ./{file.name}", words.bos, words.lead)
        if check:
            (aside / MODELFILE).write_text(contents, encoding="utf-8")
            checking.compare_replies(aside / MODELFILE, places.model, chat, words)
        if first != kind:
            ollama_import.write(aside / file.name, kind, places.model, family, chat)
        storage.publish(aside / file.name, file)
        _write_modelfile(places.out, contents)
    return _commands(places, chat, file, [], {LLAMA_CPP: "may not load a file that Ollama has written"})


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
    if (architecture, words.kind) == ("qwen3", "qwen2"):
        for_ollama.add_spelt_twins(settings, weights)
    if (context := settings[f"{architecture}.context_length"]) < text.max_position_embeddings:
        console.row("context", f"{context:,} tokens, the model's sliding window, which the programs cannot slide")
    if hasattr(whole, "vision_config"):
        console.row("vision", "the tower is left out, so the result reads text only")
    difference = for_ollama.difference(architecture, words.kind, settings)
    return _Converter(lambda kind, file: writing.write(file, kind, text, settings, weights), words, difference)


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
            local = ["--base", name] if Path(name).is_dir() else []
            script = upstream.find(upstream.ADAPTER, checkout, what)
            upstream.run(script, places.model, "f32", aside / file.name, *local)
        storage.publish(aside / file.name, file)
        if chat.layout:
            _write_keeping_edits(template, chat.jinja())
        faults = {OLLAMA: fault} if (fault := chat.difference_in_ollama) else {}
        if not for_ollama.takes_adapter(file):
            faults = {OLLAMA: f"may take no adapter on a {text.model_type} model; for Ollama, drop --adapter"}
        base_for_ollama = _link_to(base_file, places.out) if base_file else base or "BASE"
        start = f"FROM {base_for_ollama}\nADAPTER ./{file.name}"
        _write_modelfile(places.out, None if faults else chat.modelfile(start, opening_text(chat.tokenizer)))
    console.row("base", name)
    if not base:
        faults.setdefault(OLLAMA, "needs the base's name after FROM in the Modelfile; put it there, or give --base")
    elif not base_file and not faults:
        faults = {LLAMA_CPP: "needs the base as a .gguf file"}
    flags = ["-m", base_file or "BASE.gguf", "--lora", file, *["--chat-template-file", template] * bool(chat.layout)]
    return _commands(places, chat, file, flags, faults)


def _link_to(base: Path, out: Path) -> str:
    """Link to the base beside gguf/, and return the link's relative path. An uploaded Modelfile then leaks no path."""
    outside = next(folder.parent for folder in (out, out.parent) if folder.name == exports.GGUF)
    link = outside / f".base-{hashlib.sha256(os.fsencode(base)).hexdigest()[:8]}.gguf"
    if not link.is_symlink():
        link.symlink_to(base)
    return os.path.relpath(link, out)


@contextmanager
def _writing_in(out: Path) -> Iterator[Path]:
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock", timeout=0), storage.folder_aside(out / "writing") as aside:
        yield aside


def _commands(places: Places, chat: Chatting, file: Path, flags: list[Any], faults: Faults) -> list[str]:
    """Say what was written, and return the commands of the programs that have no fault."""
    prompt = [] if chat.layout else ["Once upon a time"]
    create = command("ollama", "create", places.in_ollama, "-f", places.out / MODELFILE)
    continues = command("llama-completion", *flags, "-n", chat.reply, "-p", *prompt)
    commands = {
        LLAMA_CPP: command("llama-cli", *flags, "--jinja") if chat.layout else continues,
        OLLAMA: f"{create} && {command('ollama', 'run', places.in_ollama, *prompt)}",
    }
    for name, fault in faults.items():
        console.row(name, f"has no command here, since it {fault}")
    written = f"{file} ({console.size(file.stat().st_size)}){' and its Modelfile' * (places.out / MODELFILE).exists()}"
    console.row("wrote", f"{written}; run it with{'' if faults else ' one of'}:")
    return [line for name, line in commands.items() if name not in faults]


def _write_modelfile(out: Path, text: str | None) -> None:
    """Write the Modelfile. With None, for a model that Ollama would run wrongly, set any old one aside."""
    if text:
        _write_keeping_edits(out / MODELFILE, text, from_line=1)  # FROM differs with --type
    elif (out / MODELFILE).exists():
        storage.set_aside(out / MODELFILE, "it is not for this file")


def _write_keeping_edits(path: Path, text: str, from_line: int = 0) -> None:
    """Write a file. An old one that differs may be the user's work, and is set aside first."""
    old = path.read_text(encoding="utf-8", errors="replace") if path.exists() else text
    if old.splitlines()[from_line:] != text.splitlines()[from_line:]:
        storage.set_aside(path, "it may have been edited")
    storage.write_text(path, text)


@contextmanager
def newest_step(run: Path, as_adapter: bool, base_model: str | None) -> Iterator[Places]:
    """Yield the model to convert. A checkpoint newer than the run's export is exported to a temporary folder."""
    if not (saved := stored_run.newer_checkpoint(run)):
        places = locate_adapter(run) if as_adapter else locate(run)
        exports.check(places.model)
        if steps := exports.behind_its_run(places.model):
            console.row(
                "model", f"{places.model} is of step {steps[0]}; for step {steps[1]}, name the run's own folder"
            )
        yield places
        return
    console.row("model", f"{saved}, since the run has not exported that step")
    (run / exports.GGUF).mkdir(exist_ok=True)
    with FileLock(run / exports.GGUF / ".export.lock", timeout=0), storage.folder_aside(run / "export") as aside:
        export.export_checkpoint(saved, aside, merges=not as_adapter, base_model=base_model)
        if (run / SAMPLES).exists():  # the check takes its prompts from beside the model
            shutil.copyfile(run / SAMPLES, aside / SAMPLES)
        yield locate_in_place_of(run, aside, as_adapter)

"""Turn a trained model into files for llama.cpp and Ollama.

    python to_gguf.py runs/my-chat                  8 bits a weight, in runs/my-chat/gguf/
    python to_gguf.py runs/my-chat --type q4_k_m    about 5, by llama.cpp's llama-quantize
    python to_gguf.py runs/my-chat/best             the best step and not the last, in runs/my-chat/gguf/best/

It prints the commands that run them.
"""

import sys
from pathlib import Path
from typing import Any

import transformers
from filelock import FileLock, Timeout

import config
from converting import families, modelfile, source, vocabulary, writing
from converting.source import Places, Unsupported
from errors import UserError, first_line
from running import checked
from runtime import console, storage
from runtime.console import command

REPLY = 200  # tokens, as in generate.py, for a model that only continues text
OLLAMA_ASSUMES = {"qwen3": ("qwen2",), "gemma3": ("pieces", "letters")}  # it has code of its own for these families


def make_parser() -> config.Parser:
    parser = config.Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("run", metavar="RUN_DIR", type=Path, help="a run's folder, its best/, or any model's folder")
    parser.add_argument(
        "--type",
        type=str.lower,
        choices=["f16", "q8_0", "q4_k_m"],
        default="q8_0",
        help="how weights are stored; q4_k_m needs llama.cpp's llama-quantize (default: q8_0)",
    )
    return parser


def converter_command(places: Places, kind: str) -> str:
    first = "f16" if kind == "q4_k_m" else kind
    convert = ["llama.cpp/convert_hf_to_gguf.py", places.model, "--outtype", first, "--outfile", places.file(first)]
    steps = [command("mkdir", "-p", places.out), command("python", *convert)]
    if kind != first:
        steps.append(command("llama-quantize", places.file(first), places.file(kind), kind.upper()))
    return " && ".join(steps)


def convert(places: Places, kind: str) -> list[str]:
    """Write both files, and return the commands that run them."""
    family = str(source.read_json(places.model / "config.json").get("model_type"))
    if family not in families.ARCHITECTURES:
        raise Unsupported(f"a {family} model")
    writing.library()
    quantizer = writing.find_quantizer() if kind == "q4_k_m" else None
    architecture, whole = families.ARCHITECTURES[family], source.load_config(places.model)
    text, tokenizer = whole.get_text_config(), source.load_tokenizer(places.model)
    settings, weights = families.settings(architecture, text), source.load_weights(places.model, whole)

    stops = source.stop_ids(places.model, tokenizer)
    layout = modelfile.layout_of(tokenizer) if tokenizer.chat_template else None
    words = vocabulary.describe(tokenizer, text.vocab_size, stops, layout.spell("", ["a"] * 3) if layout else None)
    settings |= words.settings
    if layout:
        settings["tokenizer.chat_template"] = words.lead + tokenizer.get_chat_template()
    if words.kind not in OLLAMA_ASSUMES.get(architecture, [words.kind]):
        console.warn(
            f"Ollama splits text for any {architecture} model by that family's rules; run this one in llama.cpp"
        )

    if hasattr(whole, "vision_config"):
        console.row("vision", "the tower is left out, so the result reads text only")

    file, reply = places.file(kind), min(REPLY, text.max_position_embeddings // 2)
    go = modelfile.go_template(layout, words.bos, words.lead) if layout else None
    ends = [token.content for number, token in tokenizer.added_tokens_decoder.items() if number in stops]
    places.out.mkdir(parents=True, exist_ok=True)
    with FileLock(places.out / ".lock", timeout=0):
        write_model(file, kind, quantizer, text, settings, weights)
        write_modelfile(places.out / "Modelfile", modelfile.contents(file.name, go, ends, reply))
    console.row("wrote", f"{file} ({console.size(file.stat().st_size)}) and its Modelfile; run it with one of:")

    create = command("ollama", "create", places.name, "-f", places.out / "Modelfile")
    if layout:
        return [command("llama-cli", "-m", file, "--jinja"), f"{create} && {command('ollama', 'run', places.name)}"]
    prompt = "Once upon a time"
    return [
        command("llama-completion", "-m", file, "-n", reply, "-p", prompt),
        f"{create} && {command('ollama', 'run', places.name, prompt)}",
    ]


def write_model(file: Path, kind: str, quantizer: str | None, *model: Any) -> None:
    with storage.folder_aside(file.parent / "writing") as aside:
        if quantizer:
            writing.write(aside / "f16.gguf", "f16", *model)
            console.row(kind, "llama-quantize is at work")
            writing.quantize(quantizer, aside / "f16.gguf", aside / file.name, kind)
        else:
            writing.write(aside / file.name, kind, *model)
        storage.publish(aside / file.name, file)


def write_modelfile(path: Path, text: str) -> None:
    """One that differs in more than the file that it names may be the user's work."""
    if path.exists() and path.read_text(encoding="utf-8", errors="replace").splitlines()[1:] != text.splitlines()[1:]:
        kept = path.with_suffix(".old")
        path.replace(kept)
        console.warn(f"the Modelfile that was there is now {kept}")
    storage.write_text(path, text)


def main(argv: list[str]) -> None:
    args = make_parser().parse_args(argv)
    transformers.logging.set_verbosity_error()
    try:
        places = source.locate(args.run)
        checked.model(places.model)
        if (best := args.run / source.BEST).joinpath("config.json").exists():
            console.row("model", f"the last step's; for the one with the lowest validation loss, name {best}")
        commands = convert(places, args.type)
    except Unsupported as what:
        raise UserError(
            f"{what} is not converted here; clone github.com/ggml-org/llama.cpp, install its requirements.txt, "
            f"and run: {converter_command(places, args.type)}"
        ) from None
    except Timeout:
        raise UserError(f"another conversion is writing to {places.out}; wait for it") from None
    except OSError as error:
        raise UserError(
            f"cannot convert {args.run} ({first_line(error)}); check the folder's permissions and the free disk space"
        ) from None
    for line in commands:
        console.say(f"  {line}")


if __name__ == "__main__":
    console.make_safe()
    try:
        main(sys.argv[1:])
    except UserError as error:
        console.show_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)

"""Turn a trained model into files for llama.cpp and Ollama.

    python to_gguf.py runs/my-chat                  8 bits a weight, in runs/my-chat/gguf/
    python to_gguf.py runs/my-chat --type q4_k_m    about 5, by llama.cpp's llama-quantize
    python to_gguf.py runs/my-chat/best             the best step and not the last, in runs/my-chat/gguf/best/
    python to_gguf.py runs/my-chat --adapter        the LoRA alone, for a base that you already have
    python to_gguf.py Qwen/Qwen3-0.6B               a model on the Hub, in gguf/qwen3-0.6b/

It prints the commands that run them: `llama-cli --jinja`, and `ollama create`.
"""

import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from filelock import Timeout

import config
from converting import places
from errors import UserError, as_a_command, first_line
from reading import decoding
from system import console


def make_parser() -> config.Parser:
    parser = config.Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("run", metavar="RUN_DIR", type=Path, help="a run, its best/, or any model's folder or Hub name")
    add(
        "--type",
        type=str.lower,
        choices=["f16", "q8_0", "q4_k_m"],
        default="q8_0",
        help="how weights are stored; q4_k_m needs llama.cpp's llama-quantize (default: q8_0)",
    )
    add("--adapter", action="store_true", help="write the LoRA alone, and not the merged model")
    add("--base", metavar="NAME", help="with --adapter: the base, as a .gguf file or by its name in Ollama")
    add("--base-model", metavar="NAME|DIR", help="where the base that was trained on is now, if it has moved")
    add("--llama-cpp", metavar="DIR", type=Path, help="a clone of llama.cpp, whose converter takes other families")
    add("--text", metavar="FILE", type=Path, help="held-out text, to measure what quantizing lost (default: samples)")
    add("--skip-check", action="store_true", help="do not try the result in llama.cpp")
    return parser


def _refuse_mistakes(args: Namespace) -> None:
    if args.base and not args.adapter:
        raise UserError("--base names the base of an adapter; add --adapter, or drop --base")
    if args.adapter and (args.text or args.type == "q4_k_m"):
        raise UserError("an adapter is not quantized; drop --type and --text, or drop --adapter")
    if args.text and not args.text.is_file():
        raise UserError(f"--text {args.text} is not a file; name a text file that the model was not trained on")
    if args.base and args.base.endswith(".gguf") and not Path(args.base).is_file():
        raise UserError(f"there is no file {args.base}; give --base the base's .gguf file, or its name in Ollama")
    if args.llama_cpp and not args.llama_cpp.is_dir():
        raise UserError(f"there is no folder {args.llama_cpp}; give --llama-cpp a clone of llama.cpp")


def _convert(args: Namespace) -> list[str]:
    held_out = decoding.read_text(args.text) if args.text else None
    downloaded = None
    if places.is_for_the_hub(args.run) and not args.adapter:
        downloaded = places.download(str(args.run))
    elif not any(args.run.glob("checkpoints/step-*")):  # with no checkpoint to export, the model must be there
        locate = places.locate_adapter if args.adapter else places.locate
        locate(args.run)

    # These take seconds to import, so they wait until the command is known to be right.
    import transformers

    from converting import conversion
    from run_files import overfitting

    transformers.logging.set_verbosity_error()
    chosen = nullcontext(downloaded) if downloaded else conversion.newest_step(args.run, args.adapter, args.base_model)
    with chosen as found:
        if notice := overfitting.notice(args.run):
            console.say(notice)
        if args.adapter:
            return conversion.convert_adapter(found, args.base, args.llama_cpp, args.base_model)
        return conversion.convert(found, args.type, args.llama_cpp, held_out, not args.skip_check)


def main(argv: list[str]) -> None:
    args = make_parser().parse_args(argv)
    _refuse_mistakes(args)
    try:
        commands = _convert(args)
    except Timeout:
        raise UserError(f"another conversion is writing to the gguf folder of {args.run}; wait for it") from None
    except OSError as error:
        raise UserError(
            f"cannot convert {args.run} ({first_line(error)}); check the folder's permissions and the free disk space"
        ) from None
    for line in commands:
        console.say(f"  {line}")


if __name__ == "__main__":
    with as_a_command():
        main(sys.argv[1:])

"""Talk to a trained model.

    python generate.py runs/gpt2-book --prompt "Once upon a time"   one answer
    python generate.py runs/gpt2-book                               a line at a time, until Ctrl-D
    python generate.py runs/gpt2-book/checkpoints/step-200          a checkpoint, even while the run trains
    python generate.py runs/gpt2-book --compare                     the base's answer, and then the run's
    python generate.py runs/chat --prompts questions.txt            each line by itself, as JSON lines
    python generate.py gpt2                                         a model on the Hub

A model with a chat template holds a conversation; any other continues your text.
"""

import re
import sys
from pathlib import Path

import config
from errors import UserError, as_a_command
from flags.arguments import hyphenate
from reading.prompts import read_prompts
from system import console

# What needs torch is imported where it is used, since that takes seconds, and help or a mistake should not wait for it.
SIGNS_OF_A_MODEL = ("model", "adapter", "checkpoints", "config.json", "adapter_config.json", "state.json")


def make_parser() -> config.Parser:
    parser = config.Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help="a run's folder, a checkpoint's or a model's, or a name on the Hub")
    asked = parser.add_mutually_exclusive_group()
    asked.add_argument("--prompt", help="answer this and exit (default: read lines)")
    asked.add_argument("--prompts", metavar="FILE", help="answer each line by itself, and print JSON lines")
    parser.add_argument("--system", help="a system message, for a chat (default: none)")
    parser.add_argument("--raw", action="store_true", help="continue the text, even if there is a chat template")
    parser.add_argument("--compare", action="store_true", help="also show the answer of the run's base model")
    parser.add_argument("--base-model", metavar="NAME|DIR", help="where the base is now, if it has moved")
    parser.add_argument("--max-new-tokens", type=config.COUNT, default=200, metavar="N", help="(default: 200)")
    parser.add_argument("--temperature", type=config.NON_NEGATIVE, default=0.7, help="0 is greedy (default: 0.7)")
    parser.add_argument("--seed", type=config.WHOLE, help="(default: a new one each time)")
    parser.add_argument("--device", choices=["auto", "cuda", "mps", "cpu"], default="auto", help="(default: auto)")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model run its own Python code")
    return parser


def is_on_the_hub(name: str) -> bool:
    """Whether the Hub has this model. It is not asked about what looks like a path, such as a mistyped run."""
    first = name.partition("/")[0]
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name, re.ASCII) or first == "runs" or Path(first).exists():
        return False
    from system import hub

    return bool(hub.fetch_optional(name, "config.json"))


def main() -> None:
    args = make_parser().parse_args(hyphenate(sys.argv[1:]))
    lines = None if args.prompts is None else read_prompts(args.prompts)
    folder = Path(args.run).absolute()
    is_here = folder.name.startswith("step-") or any((folder / name).exists() for name in SIGNS_OF_A_MODEL)
    if not is_here and not is_on_the_hub(args.run):
        raise UserError(
            f"there is no model in {args.run}; name a run, which writes model/ when it finishes or is stopped, "
            "or a model on the Hub, after `hf auth login` if it is gated"
        )

    from run_files import overfitting, talking

    if notice := overfitting.notice(Path(args.run)):
        console.aside(notice)
    if lines:
        talking.answer_lines(args, not is_here, lines)
    else:
        talking.converse(args, not is_here)


if __name__ == "__main__":
    with as_a_command():
        main()

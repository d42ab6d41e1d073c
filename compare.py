"""Compare runs: their results, the settings that differ, and their curves in one plot.

    python compare.py runs/small runs/large
    python compare.py runs/* --out sweep.svg

It only reads the runs, so they may still be training.
"""

import os
import sys
import unicodedata
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, count, cycle, product
from pathlib import Path
from typing import Any

import config
from errors import UserError, as_a_command, first_line
from reading.sources import SCORES
from reading.upgrade import newest_state, upgrade
from run_files import marking, measures, metrics_log, plot
from run_files.marking import FIELD
from run_files.measures import LOSS, REWARD, Measure
from run_files.page import flag_value
from system import checksums, console, private, storage
from system.console import printable

MARK = "<desc>written by hometrain compare</desc>"
# These flags belong to one command, and not to the run.
NOT_SETTINGS = {"out", "resume", "overwrite", "stop_after", "eval_only"}


@dataclass(frozen=True)
class Result:
    name: str
    numbers: dict[str, str]  # by column
    settings: dict[str, Any] = field(default_factory=dict)
    measured_on: tuple[Any, ...] | None = None  # what the validation loss depends on, beside the model
    training: plot.Points = field(default_factory=list)
    validation: plot.Points = field(default_factory=list)
    measure: Measure = LOSS


def damaged(path: Path, fix: str = "the run's own command writes it again") -> UserError:
    return UserError(f"cannot read {path}, which is damaged; {fix}, or leave that run out")


def read_summary(path: Path) -> dict[str, Any]:
    try:
        return checksums.unsealed(path.read_bytes()) if path.exists() else {}
    except ValueError:
        raise damaged(path) from None


def read_scores(path: Path) -> list[metrics_log.Row]:
    try:
        return [checksums.unsealed(line) for line in path.read_bytes().splitlines()] if path.exists() else []
    except ValueError:
        raise damaged(path, "delete it and score again") from None


def _title(titles: dict[str, str], score: metrics_log.Row, kind: str, name: str) -> str:
    """Title a scored file or model. The same content gets the same title, and other content of that name a number."""
    content = score.get("fingerprints", {}).get(kind) or name
    if content not in titles:
        numbered = (f"{name} ({number})" for number in count(2))
        titles[content] = next(title for title in chain([name], numbered) if title not in titles.values())
    return titles[content]


def score_columns(scores: list[metrics_log.Row], titles: dict[str, str]) -> dict[str, str]:
    """Make the columns of each file that --eval-only has scored. `titles` has those of other runs' columns."""
    columns = {}
    for score in scores:
        file = _title(titles, score, "data", " ".join(map(os.path.normpath, score["data"])))
        if score["bits_per_byte"] is not None:
            columns[f"bits/byte on {file}"] = f"{score['bits_per_byte']:.4f}"
        if "val_reward" in score:
            columns[f"reward on {file}"] = f"{score['val_reward']:.4f}"
        columns |= answer_columns(score, f"on {file}")
    return columns


def answer_columns(score: metrics_log.Row, where: str) -> dict[str, str]:
    """The shares of right answers and of valid JSON. Each field's share has a table of its own."""
    return {f"{what} {where}": share for what, share in marking.shares(score).items()}


def read(name: str, titles: dict[str, str] | None = None) -> list[Result]:
    """The result of a run, or else of each model that --eval-only has scored into this folder."""
    folder, titles = Path(name).expanduser(), {} if titles is None else titles
    state, rows = newest_state(folder), list(metrics_log.read_metrics(folder))
    if state.get("metrics") and metrics_log.as_at(state["metrics"], folder / metrics_log.METRICS) is None:
        raise damaged(folder / metrics_log.METRICS)
    summary, scores = read_summary(folder / "summary.json"), read_scores(folder / SCORES)
    if scores and not (rows or state):
        models: dict[str, str] = {}
        by_model = defaultdict(list)
        for row in scores:
            by_model[_title(models, row, "model", row["model"])].append(row)
        return [Result(model, score_columns(its, titles)) for model, its in by_model.items()]
    if not (rows or state or "settings" in summary):
        raise UserError(f"there is no run in {name}; name the folders that were given as --out")
    steps = max([summary.get("steps", 0), state.get("step", 0), *(row["step"] for row in rows)])
    summary = summary if summary.get("steps") == steps else {}  # else it is of an earlier pause
    settings = (upgrade(summary) if "settings" in summary else state).get("settings", {})
    measure = measures.of_row(rows[0] if rows else {})
    training, validation = metrics_log.curve(rows, measure.name), metrics_log.curve(rows, measure.val_key)
    if steps and [step for step, _ in validation] == [0]:  # that is the starting model's loss, and not the run's
        validation = []
    latest = next((row for row in reversed(rows) if "tokens" in row), {}) | summary
    best_step, best = measure.best(validation) if validation else (None, None)
    planned = None if settings.get("epochs") == "auto" else settings.get("max_steps")
    columns = [
        ("steps", steps, ","),
        ("of", planned if rows and planned != steps else None, ","),
        ("tokens", latest.get("tokens"), ","),
        (f"val {measure.name}", summary.get(measure.val_key, validation[-1][1] if validation else None), ".4f"),
        (measure.at_best, best, ".4f"),
        ("at step", best_step, ","),
        ("tokens/s", latest.get("tokens_per_s"), ",.0f"),
        ("peak MiB", max(filter(None, summary.get("peak_memory_mb", [])), default=None), ",.0f"),
        ("epsilon", summary.get("epsilon"), ".3f"),
    ]
    numbers = {title: "" if value is None else format(value, form) for title, value, form in columns}
    if knew := summary.get("general_knowledge"):
        numbers["knew"] = f"{knew['before']} -> {knew['after']}"
    numbers |= answer_columns(summary.get("held_out_score", {}), "held out")
    numbers |= score_columns([score for score in scores if score["step"] == steps], titles)
    known, measured_on = state.get("identity", {}), None
    if validation and "data" in known:
        held_out_from = None if settings["val_data"] else known["data"]
        measured_on = known["tokenizer"], known["validation data"], held_out_from, settings["seq_len"]
    return [Result(name, numbers, settings, measured_on, training, validation, measure)]


def width(text: str) -> int:
    """The width of a text in a terminal's cells."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def table(lines: list[list[str]], numbers: bool) -> str:
    lines = [[printable(cell) or "-" for cell in line] for line in lines]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]

    def padded(cell: str, column: int) -> str:
        gap = " " * (widths[column] - width(cell))
        return gap + cell if numbers and column else cell + gap

    return "\n".join("  ".join(padded(cell, i) for i, cell in enumerate(line)).rstrip() for line in lines)


def results_table(runs: list[Result]) -> str:
    titles = dict.fromkeys(title for run in runs for title in run.numbers)
    filled = [title for title in titles if any(run.numbers.get(title) for run in runs) and not title.startswith(FIELD)]
    return table([["run", *filled], *([run.name, *(run.numbers.get(t, "") for t in filled)] for run in runs)], True)


def fields_table(runs: list[Result]) -> str:
    titles = dict.fromkeys(title for run in runs for title in run.numbers if title.startswith(FIELD))
    lines = [[title.removeprefix(FIELD), *(run.numbers.get(title, "") for run in runs)] for title in titles]
    return table([["field", *(run.name for run in runs)], *lines], True) if lines else ""


def settings_table(runs: list[Result]) -> str:
    defaults = config.flag_defaults()  # a flag may be newer than a run
    given = [(run.name, defaults | run.settings) for run in runs if run.settings]
    flags = dict.fromkeys(flag for _, settings in given for flag in settings if flag in defaults.keys() - NOT_SETTINGS)
    differing = [flag for flag in flags if len({flag_value(settings.get(flag)) for _, settings in given}) > 1]
    if not differing:
        return "no setting differs" if len(given) > 1 else ""
    lines = [[name, *(flag_value(settings.get(flag)) for flag in differing)] for name, settings in given]
    return table([["run", *map(config.spelling, differing)], *lines], False)


def curves(runs: list[Result]) -> str:
    training, validation = [], []
    for run, (dash, colour) in zip(runs, cycle(product(plot.DASHES, plot.COLOURS))):
        training.append(plot.Curve(run.training, run.name, colour, dash, faint=True))
        validation.append(plot.Curve(run.validation, run.name, colour, dash, measured=True, measure=run.measure))
    measure = REWARD if all(run.measure is REWARD for run in runs) else LOSS
    caption = f"validation {measure.name}, with a large dot at its {measure.at_best}; training {measure.name} is faint"
    heading = f'<text x="60" y="22">{caption}</text>'
    return plot.draw(training + validation, [(curve.label, curve) for curve in validation], MARK + heading)


def write_plot(path: Path, svg: str) -> None:
    try:
        if path.exists() and not (
            path.is_file() and path.stat().st_size < 2**26 and MARK.encode() in path.read_bytes()
        ):
            raise UserError(f"{path} is not a plot of this command's, and would be replaced; choose another --out")
        storage.write_text(path, svg)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}); choose another --out") from None


def make_parser() -> config.Parser:
    parser = config.Parser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", default="compare.svg", metavar="FILE", help="the plot (default: compare.svg)")
    return parser


def main() -> None:
    args = make_parser().parse_args(sys.argv[1:])
    runs: list[Result] = []
    titles: dict[str, str] = {}
    for name in {os.path.realpath(name): name for name in args.runs}.values():
        try:
            runs += read(name, titles)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"cannot read {name} as a run ({first_line(error)}); restore it, or leave it out") from None
    console.stream("\n\n".join(filter(None, [results_table(runs), fields_table(runs), settings_table(runs)])) + "\n\n")
    if len({run.measured_on for run in runs} - {None}) > 1:
        console.warn(
            "the validation losses do not compare, as the text, the tokenizer or --seq-len differs; "
            "score one file on each run with --eval-only, and go by bits per byte"
        )
    if drawn := [run for run in runs if run.training or run.validation]:
        secret = any(Path(name, "privacy.json").expanduser().exists() for name in args.runs)  # and so are its losses
        with private.new_files() if secret else nullcontext():
            write_plot(Path(args.out).expanduser(), curves(drawn))
        console.say(f"the curves are in {args.out}")


if __name__ == "__main__":
    with as_a_command():
        main()

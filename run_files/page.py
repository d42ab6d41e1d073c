"""report.html: the run on one page that needs no script and no other file, and fits a phone."""

import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

from config import flag_defaults
from flags.arguments import spelling
from reading.sources import HELD_OUT_ANSWERS, KNOWLEDGE, REPLIES, REPORT, SCORED_ANSWERS
from run_files import knowledge, marking, measures, metrics_log, plot, rewarded
from system import console, storage

_REFRESH_SECONDS = 60  # a reload closes what the reader has unfolded, so it must not come often
_MOST_BETWEEN = 20  # of one prompt's answers, between its first and its latest
_MOST_CHARACTERS = 2000  # of one text
_MOST_WRONG, _WRONG_IN_SIGHT = 200, 10  # answers of one score; all but the first few are folded away
_SCORES = re.compile("<section>.*</section>|(?=<h2>Settings</h2>)", re.DOTALL)  # their place in a page
_YEAR = 365 * 86400
_KANA = re.compile("[\u3041-\u30ff]")

_MARK = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="hometrain">'

# All text is escaped. Should that ever fail, the policy still lets the browser run nothing and fetch nothing.
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 16px/1.45 system-ui, sans-serif; max-width: 44rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 }
h2 { font-size: 1.15rem; margin: 1.5rem 0 .5rem }
h3 { font-size: 1rem; margin: 0 }
p, ul { margin: .4rem 0 }
ul { padding-left: 1.2rem }
progress { width: 100%; height: 1.4rem }
article { border: 1px solid #8886; border-radius: .5rem; padding: .75rem; margin: .75rem 0 }
summary { cursor: pointer; padding: .6rem 0 }
table { width: 100%; border-collapse: collapse }
th, td { border-top: 1px solid #8884; padding: .25rem 0; vertical-align: top }
th { font-weight: normal; text-align: left; padding-right: .75rem; width: 60% }
td { text-align: right }
svg { display: block; width: 100%; overflow: visible }
svg rect { fill: none }
svg path { stroke: #8885 }
svg text { fill: currentColor }
.note { opacity: .7; font-size: .875rem }
.text { display: block; white-space: pre-wrap; max-height: 30rem; overflow: auto }
.answer { border-left: 3px solid #8886; padding-left: .6rem; margin-top: .6rem }
.answer p { margin: 0 }
.latest { border-color: #1f77b4 }
.expected { border-color: #1b9e77 }
.wrong { border-color: #d95f02 }
.warnings { background: #d95f0222; border-radius: .5rem; padding: .5rem .75rem .5rem 1.7rem }
/* The drawing shrinks with the screen, so its letters must grow to stay legible. */
@media (max-width: 32rem) { svg { font-size: 21px; width: 94%; margin-left: 4% } svg polyline { stroke-width: 3 } }
</style>"""


@dataclass(frozen=True)
class Status:
    state: str  # "training", "paused", "stopped", "finished", "failed" or "scored"; only "training" refreshes
    step: int
    steps: int | None  # None while --epochs auto has not yet found the run's length
    seconds_left: float | None  # None if unknown


def write(
    folder: Path, status: Status, settings: dict[str, Any], warnings: Sequence[str], sources: Sequence[str] = ()
) -> None:
    """Replace the folder's page, from its metrics.jsonl and samples.jsonl. `sources` are the names of a mix."""
    path = folder / REPORT
    if path.exists() and path.stat().st_size and not path.read_bytes().startswith(_MARK.encode()):
        if (warning := f"{path} was not written by a run, so this one writes no page; rename it") not in warnings:
            console.warn(warning)
        return
    name, going = folder.resolve().name, status.state == "training"
    measure = measures.of_settings(settings)
    parts = [
        _MARK,
        _HEAD,
        f'<meta http-equiv="refresh" content="{_REFRESH_SECONDS}">' if going else "",
        f"<title>{_escaped(name)}: {_headline(status)}</title>",
        f"<h1>{_text(name)}</h1>",
        _progress(status),
        _section("Warnings", _warnings(warnings)),
        _section(measure.name.capitalize(), _losses(folder, sources)) if status.state != "scored" else "",
        _section("Best and worst replies", _rewarded(folder)),
        _section("What it forgot", _forgotten(folder)),
        _scores(folder),
        _section("Answers", "\n".join(map(_prompt, _samples(folder)))),
        _section("Settings", _settings(settings)),
    ]
    _publish(path, "\n".join(filter(None, parts)) + "\n", going)


def update_scores(folder: Path, step: int, settings: dict[str, Any]) -> None:
    """Put the latest marked answers on the folder's page, and leave the rest as the run wrote it."""
    path = folder / REPORT
    html = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    if html.startswith(_MARK) and (folder / metrics_log.METRICS).exists():
        _publish(path, _SCORES.sub(lambda _: _scores(folder), html, count=1), going=False)
    else:
        write(folder, Status("scored", step, None, None), settings, console.warnings)


def _publish(path: Path, html: str, going: bool) -> None:
    storage.write_text(path, html)
    if not going:
        # HTTP dates files to the second, so a browser would keep for good a page from earlier in this second.
        with suppress(OSError):
            os.utime(path, (time.time(), time.time() + 1))


def _escaped(text: str) -> str:
    """Text made safe for HTML. All that the user or the model wrote comes through here."""
    shown = console.printable(text[:_MOST_CHARACTERS].replace("\r\n", "\n"), keep="\n\t")
    rest = len(text) - _MOST_CHARACTERS
    return escape(shown) + (f" … ({console.plural(rest, 'more character')})" if rest > 0 else "")


def _text(text: str, style: str = "") -> str:
    """Escaped text in a <bdi>, so that right-to-left writing cannot reorder what is around it."""
    language = ' lang="ja"' if _KANA.search(text) else ""  # or the browser may draw kanji in their Chinese forms
    kind = f' class="{style}"' if style else ""
    return f"<bdi{kind}{language}>{_escaped(text)}</bdi>"


def _note(html: str) -> str:
    return f'<p class="note">{html}</p>'


def _section(title: str, html: str) -> str:
    return f"<h2>{title}</h2>\n{html}" if html else ""


def _table(rows: Sequence[tuple[str, str]]) -> str:
    return "<table>" + "\n".join(f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in rows) + "</table>"


def _folded(title: str, html: str) -> str:
    return f"<details><summary>{title}</summary>\n{html}</details>"


def _article(prompt: str, *answers: str) -> str:
    return f"<article><h3>{_text(prompt, 'text')}</h3>{''.join(answers)}</article>"


def _headline(status: Status) -> str:
    length = f" of {status.steps:,}" if status.steps else ""
    return f"{_escaped(status.state.capitalize())} at step {status.step:,}{length}"


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _progress(status: Status) -> str:
    now, left = time.time(), status.seconds_left
    parts = [f"<p><strong>{_headline(status)}</strong></p>"]
    if status.steps:
        parts.append(f'<progress value="{status.step}" max="{status.steps}"></progress>')
    written = f"Written at {_clock(now)} {time.strftime('%Z')}."
    if status.state == "training":
        if left is None or not math.isfinite(left):
            parts.append("<p>The time left is not known yet.</p>")
        else:  # the page may be read long after it was written, so it gives the time of day too
            until = f", until {_clock(now + left)}" if left < _YEAR else ""
            parts.append(f"<p>About {console.duration(left)} left{until}.</p>")
        written += " Each evaluation rewrites this page; a run that was killed cannot."
    elif status.state in ("paused", "stopped"):
        drop = ", without <code>--stop-after</code>," if status.state == "paused" else ""
        parts.append(f"<p>The same command{drop} resumes it.</p>")
    elif status.state == "failed":
        parts.append("<p>The error is in the run's terminal.</p>")
    return "\n".join([*parts, _note(written)])


def _warnings(warnings: Sequence[str]) -> str:
    items = "\n".join(f"<li>{_text(warning)}</li>" for warning in dict.fromkeys(warnings))
    return f'<ul class="warnings">{items}</ul>' if items else ""


def _losses(folder: Path, sources: Sequence[str]) -> str:
    """Draw the curves over a table of their latest values. It is their legend, since the SVG's is tiny on a phone."""
    curves, evaluation = metrics_log.loss_curves(folder, sources)
    if not curves:
        return _note("No loss has been measured yet.")
    figures = []
    for key, curve in curves.items():
        in_a_mix = key.startswith(metrics_log.SOURCE)
        line, label = ("┅", f"validation of {_text(curve.label)}") if in_a_mix else ("━", curve.label)
        figures.append((f'<span style="color: {curve.colour}">{line}</span> {label}', _at(*curve.points[-1])))
    for key, curve in curves.items():
        if key == curve.measure.val_key:
            figures.append((f"{curve.measure.at_best} validation", _at(*curve.measure.best(curve.points))))
    for key, value in evaluation.items():  # an objective's own, such as DPO's reward accuracy
        if key.startswith("val_") and not key.startswith("val_loss") and key not in curves and value is not None:
            figures.append((_text(key.removeprefix("val_").replace("_", " ")), _at(evaluation["step"], value)))
    return plot.draw(list(curves.values())) + _table(figures)


def _at(step: int, value: float) -> str:
    return f'{value:.4f} <span class="note">step&nbsp;{step:,}</span>'


def _rewarded(folder: Path) -> str:
    if not (rows := rewarded.read(folder)):
        return ""
    parts = [_note(f"Of step {rows[0]['step']:,}. {REPLIES} has them all.")]
    for best, worst in rewarded.extremes(rows)[:_WRONG_IN_SIGHT]:
        good = _quote(rewarded.in_words(best), best["reply"], "expected")
        bad = _quote(rewarded.in_words(worst), worst["reply"], "wrong") if worst is not best else ""
        parts.append(_article(best["prompt"], good, bad))
    return "\n".join(parts)


def _forgotten(folder: Path) -> str:
    rows = knowledge.read(folder)
    if not (score := knowledge.totals(rows)):
        return ""
    parts = [f"<p>It {knowledge.in_words(score)}.</p>"]
    parts.append(_note(f"At step {rows[0]['step']:,}. {KNOWLEDGE} has every answer."))
    for row in knowledge.lost(rows):
        before, after = _quote("before", row["before"], "expected"), _quote("after", row["after"], "wrong")
        parts.append(_article(row["question"], before, after))
    return "\n".join(parts)


def _scores(folder: Path) -> str:
    held_out, scored = (marking.read_answers(folder / name) for name in (HELD_OUT_ANSWERS, SCORED_ANSWERS))
    parts = [_section("Score on held-out rows", _score(held_out, HELD_OUT_ANSWERS))] if held_out else []
    if scored:
        parts.append(_section(f"Score on {_text(str(scored[0].get('data')))}", _score(scored, SCORED_ANSWERS)))
    return "<section>" + "\n".join(parts) + "</section>"


def _score(rows: list[metrics_log.Row], file: str) -> str:
    """Show how many answers are right, and then each wrong answer beside the expected one."""
    score, wrong = marking.totals(rows), []
    before = {what: _note(f"the base model: {share}") for what, share in marking.shares(score, "base_").items()}
    table = _table([(_text(what), share + before.get(what, "")) for what, share in marking.shares(score).items()])
    for row in rows:
        marks = marking.mark(row["answer"], row["expected"])
        if not marks["right"]:
            given = _quote(_fault(marks), row["answer"], "wrong")
            wrong.append(_article(row["prompt"], given, _quote("expected", row["expected"], "expected")))
    parts = [table, _note(f"At step {rows[0]['step']:,}. {file} has every answer."), *wrong[:_WRONG_IN_SIGHT]]
    if rest := wrong[_WRONG_IN_SIGHT:_MOST_WRONG]:
        left_out = f", of {len(wrong) - _WRONG_IN_SIGHT:,}" if len(wrong) > _MOST_WRONG else ""
        parts.append(_folded(console.plural(len(rest), "more wrong answer") + left_out, "\n".join(rest)))
    return "\n".join(parts)


def _fault(marks: metrics_log.Row) -> str:
    if marks.get("valid") is False:
        return "not valid JSON"
    fields = ", ".join(name for name, is_right in marks.get("fields", {}).items() if not is_right)
    return f"wrong in {_text(fields)}" if fields else "wrong"


def _samples(folder: Path) -> list[list[metrics_log.Row]]:
    """Each prompt's rows, by step. Prompts that a resumed run no longer asks come last."""
    found: dict[str, dict[int, metrics_log.Row]] = defaultdict(dict)
    for row in metrics_log.read_samples(folder):
        found[row["prompt"]][row["step"]] = row  # of a step that ran twice, the second time counts
    prompts = [[rows[step] for step in sorted(rows)] for rows in found.values()]
    return sorted(prompts, key=lambda rows: (-rows[-1]["step"], rows[-1]["number"]))


def _prompt(rows: list[metrics_log.Row]) -> str:
    answers = [list(alike) for _, alike in groupby(rows, key=lambda row: row["answer"])]
    between, parts = answers[1:-1], [f"<h3>{_text(rows[-1]['prompt'], 'text')}</h3>"]
    if len(answers) > 1:
        parts.append(_answer(answers[0]))
    if between:
        count = min(len(between), _MOST_BETWEEN)
        shown = [_answer(between[number * len(between) // count]) for number in range(count)]
        title = f"{console.plural(len(between), 'answer')} in between"
        if count < len(between):
            title = f"{count} of the {title}"
            shown.append(_note("samples.jsonl has them all."))
        parts.append(_folded(title, "\n".join(shown)))
    parts.append(_answer(answers[-1], "latest"))
    if (expected := rows[-1].get("expected")) is not None:
        parts.append(_quote("expected", expected, "expected"))
    return "<article>" + "\n".join(parts) + "</article>"


def _answer(alike: list[metrics_log.Row], style: str = "") -> str:
    """Quote an answer once for all the consecutive steps that gave it."""
    first, last = alike[0]["step"], alike[-1]["step"]
    return _quote(f"step {first:,}" if first == last else f"steps {first:,} to {last:,}", alike[0]["answer"], style)


def _quote(label: str, text: str, style: str) -> str:
    shown = _text(text.strip("\n"), "text") if text.strip() else "<em>(blank)</em>"
    classes = f"answer {style}".strip()
    return f'<div class="{classes}">{_note(label)}{shown}</div>'


def _settings(settings: dict[str, Any]) -> str:
    """A table of the run's flags. Most have their default, and those are folded away."""
    defaults = {name: flag_value(default) for name, default in flag_defaults().items()}
    chosen: list[tuple[str, str]] = []
    others: list[tuple[str, str]] = []
    for name in (name for name in settings if name in defaults):
        value = flag_value(settings[name])
        row = f"<code>{spelling(name)}</code>", _text(value or "unset")
        (others if value == defaults[name] else chosen).append(row)
    folded = _folded(f"{len(others)} at their defaults", _table(others)) if others else ""
    return (_table(chosen) if chosen else "") + folded


def flag_value(value: Any) -> str:
    """Format a flag's value for a table of settings. An unset flag gives an empty string."""
    if isinstance(value, list | tuple):
        return " ".join(map(flag_value, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.10g}"  # a tenth of 3e-4 is 2.9999999999999997e-05
    return "" if value is None else str(value)

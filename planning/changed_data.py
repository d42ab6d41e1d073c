"""A run whose tokens are no longer those of its checkpoint.

If the files are the same, a reader has been corrected, and the run goes on. If the data has changed, only a new run
can, and this works out its command.
"""

import os
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from config import SIZED, path_flags
from corpus import Corpus
from errors import UserError
from flags import flag_file, run_flags
from job import Job
from reading import change_check, documents, folders
from reading.sources import RUN_MARKER, find
from run_files import exports, origin
from running import export, identity, length
from running.summary import training_command
from system import console, storage

# The run's model has these built in.
_OF_THE_MODEL = {"model", "base_model", "pin", "from_scratch", "layers", "heads", "width", "tokenizer", "add_tokens"}
_OF_THE_MODEL |= {"size", "mlp_width", "lora", "lora_alpha", "lora_targets"}
_HOW_READ = ("text_field", "encoding", "clean", "no_mask", "speaker", "val_fraction")


def settle(job: Job, corpora: list[Corpus]) -> Job:
    """Let a run go on with corrected text, or refuse it if only its data differs. identity.py refuses other changes."""
    assert job.saved
    state, peers = job.saved.state, job.ranks.peers
    if job.technique.own_data:  # the checkpoint knows nothing of a client's data, and only its ledger does
        return job if _without_the_extra(job) else replace(job, reread=_reread(job, corpora))
    names = identity.differing(state["identity"], job.digests)
    if skipped := peers.from_rank_0(lambda: names and _without_the_extra(job)):
        raise UserError(f"the run in {job.cfg.folder} has read other data, and {skipped}")
    names, reread = peers.from_rank_0(lambda: [names, _reread(job, corpora) if names else ""])
    if reread and "tokenizer" not in names:
        state["identity"] |= job.digests
        identity.check_inputs(job)
        if state["step"] >= length.Length(job).last_step:  # no step is left, so its result stays as it is
            return replace(job, reread=reread)
        console.row("reading", "the same files now read differently, so the run goes on with the corrected text")
        if state["plateau"]:  # the held-out text has changed too, so the earlier losses do not compare
            state["plateau"] |= {"lowest": None, "misses": 0}
        return replace(job, reread=reread, reading=job.reading | {"corrected": state["step"]})
    if names == ["data"]:
        try:
            identity.check_inputs(job)
        except UserError as error:
            raise UserError(f"{error}{peers.from_rank_0(lambda: _way_on(job, corpora[0]))}") from None
    return job


def _without_the_extra(job: Job) -> str | None:
    """Say which files are skipped for want of the documents extra, whose packages an upgrade may have changed."""
    reason = documents.missing_extra("pdf")
    skipped = find([*job.cfg.data, *job.cfg.val_data], None, "aozora" in job.cfg.clean)[1] if reason else []
    return next((line for line in folders.explained(skipped) if reason and line.endswith(reason)), None)


def _reread(job: Job, corpora: list[Corpus]) -> str:
    """The value of Job.reread. Documents are read by libraries, so they may change with no new version of the rules."""
    assert job.saved
    kinds, known = {each.kind for data in corpora for each in data.sources}, job.saved.state["origin"]["data"]
    if job.reading["version"] == Corpus.version and kinds.isdisjoint(documents.MODULES):
        return ""
    if job.technique.own_data:  # the checkpoint has only client 0's flags
        is_same = _is_untouched(job, corpora)
    elif known:
        then, now = ({flag: each["fingerprint"] for flag, each in data.items()} for data in (known, job.origin.data))
        is_same = then == now and _is_read_alike(job)
    else:
        old = job.saved.state["settings"]
        is_same = job.technique.secret_data and _is_read_alike(job) and _is_untouched(job, corpora)
        is_same &= all(_names(old[flag]) == _names(getattr(job.cfg, flag)) for flag in ("data", "val_data"))
    by_file = kinds <= {"text", *documents.MODULES} and not job.end_ids and not job.cfg.speaker
    return "" if not is_same else "files" if by_file else "records"


def _is_read_alike(job: Job) -> bool:
    assert job.saved
    old, new, chat = identity.saved_settings(job.saved), identity.settings(job.cfg), job.saved.state["chat"] or {}
    if (old["chat_template"] or new["chat_template"]) and chat.get("template") != job.tokenizer.chat_template:
        return False
    return all(old.get(name) == new.get(name) for name in _HOW_READ)


def _began(job: Job) -> float:
    marker = job.cfg.folder / RUN_MARKER
    return marker.stat().st_mtime if marker.exists() else 0


def _names(arguments: Sequence[str]) -> list[str]:
    return [os.path.basename(os.path.normpath(argument)) for argument in arguments]


def _is_untouched(job: Job, corpora: list[Corpus]) -> bool:
    """A private run has no hash of its files, so their dates must tell that they are the same."""
    sources = [each for data in corpora for each in data.sources]
    paths = {Path(each.file) for each in sources}
    paths |= {Path(each.file).parent for each in sources if each.in_folder and not each.member}
    return all(path.exists() and path.stat().st_mtime <= _began(job) for path in paths)


def _has_only_grown(job: Job, data: Corpus) -> bool:
    """Whether all that the run read is still there, and read as it was. The run's fingerprint is the proof."""
    assert job.saved
    known, version = job.saved.state["origin"]["data"].get("data"), job.reading["version"]
    if not known or not _is_read_alike(job) or (version < 4 and job.cfg.speaker):  # chat logs were not masked then
        return False
    return known["fingerprint"] in map(origin.of_data, _as_it_may_have_been(job, data, known["files"]))


def _as_it_may_have_been(job: Job, data: Corpus, arguments: list[Any]) -> Iterator[Corpus]:
    """The data without the new arguments, then without the new files, then with one of those cut to its old length."""
    names, size = _names(job.cfg.data), sum(size for _, size in arguments)
    named = [each for each in data.sources if names[each.argument] in dict(arguments)]
    yield replace(data, sources=named)
    newer = {each for each in named if each.file in data.watched and os.stat(each.file).st_ctime > _began(job)}
    yield replace(data, sources=[each for each in named if each not in newer])
    size -= sum(each.size for each in named if each not in newer)
    for grown in (each for each in newer if 0 < size < each.size and not each.member):
        (start := copy(data.watched[grown.file])).digest = change_check.digest_of_the_start(Path(grown.file), size)
        sources = [each for each in named if each == grown or each not in newer]
        yield replace(data, sources=sources, watched=data.watched | {grown.file: start})


def _way_on(job: Job, data: Corpus) -> str:
    """The end of the error: a command for a new run, which starts from this run's model if data was only added."""
    run = job.cfg.folder.absolute()
    new = next(path for number in count(2) if not (path := run.with_name(f"{run.name}-{number}")).exists())
    if _has_only_grown(job, data):
        how, flags = "go on from its model", _from_its_model(job, run)
    else:
        how, flags = "since its model may have learnt what the data no longer has, start afresh", _afresh(job)
    if not flags:
        return ""
    flags |= {"trust_remote_code": True} if job.cfg.trust_remote_code else {}
    words = flag_file.words_of(flags | {"out": console.nearby(new)})
    return f"; or {how}, with the data as it is now: {training_command(*words)}"


def _from_its_model(job: Job, run: Path) -> dict[str, Any] | None:
    assert job.saved
    settings = job.saved.state["settings"]
    start = run / ("adapter" if settings["lora"] else "model")
    if not storage.ours(start) or exports.behind_its_run(start):  # it was killed before it could export
        try:
            export.export_checkpoint(Path(job.saved.path), run, False, None, job.cfg.trust_remote_code)
        except UserError:
            return None
    chosen = {name: settings[name] for name in SIZED} if job.cfg.size else {}
    chosen.pop("warmup_steps", None)  # the new run has another length
    flags = {name: value for name, value in (chosen | job.flags).items() if name not in _OF_THE_MODEL}
    if start.name == "adapter" and job.origin.base and job.origin.base.paths:  # it may have moved
        flags |= {"base_model": console.nearby(Path(job.cfg.base).resolve())}
    return {"model": console.nearby(start), **flags}


def _afresh(job: Job) -> dict[str, Any]:
    """The run's flags, with the model from before the first of the runs that have read this data."""
    assert job.saved
    first, seen = job.flags, set[Path]()
    names = {*_names(job.cfg.data), *_names(job.saved.state["settings"]["data"])}
    while (model := Path(first.get("model", "")).resolve()) not in seen and storage.ours(model):
        earlier = run_flags.recorded(model.parent, path_flags())
        if not earlier or names.isdisjoint(_names(earlier.get("data", ()))):
            break
        first, seen = earlier, {*seen, model}
    of_the_model = {name: value for name, value in first.items() if name in _OF_THE_MODEL - {"pin"}}
    return of_the_model | {name: value for name, value in job.flags.items() if name not in _OF_THE_MODEL}

"""From the flags to the corpora that a run reads. No torch here, so launch.py can report a mistake in them at once."""

import glob
import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from config import Config
from corpus import Corpus, Document, Source
from errors import UserError
from reading import chat_logs, sources
from reading.fields import Chat
from reading.sources import DEMO

# The limits of the early check, which keep it to a fraction of a second. The ranks find the mistakes beyond them.
MOST_SECONDS = 0.3  # of this process's CPU time, for reading
MOST_FILES = 1000  # that are listed
MOST_BYTES = 2**26  # of one file, since finding its encoding may scan it whole
# An objective cannot be asked without torch. The files of one that is not listed are found, and not read.
READS_PAIRS = {None: False, "dpo.Dpo": True, "balance.Balance": False, "distillation.Distillation": False}
READS_PAIRS |= {"rewards.Rewards": False, "self_teaching.SelfTeaching": False}


def find(
    cfg: Config,
    secret: bool,
    own: bool,
    pairs: bool,
    twice: list[str] | None = None,
    find_sources: Callable[..., tuple[list[Source], list[str]]] = sources.find,
    kind: type[Corpus] = Corpus,
) -> tuple[list[Corpus], list[str]]:
    """The training corpus, the validation corpus if there is one, and the files passed over.

    `secret` and `own` are the technique's secret_data and own_data, and `pairs` is the objective's reads_pairs.
    """
    zips = "aozora" in cfg.clean
    train, skipped = find_sources(cfg.data, twice, zips) if cfg.data else ([Source(DEMO, "demo")], [])
    val, also_skipped = find_sources(cfg.val_data, twice, zips)
    held_out = {source.identity for source in val}
    train = [source for source in train if source.identity not in held_out]
    train = train or (val if cfg.eval_only else [])
    if not train:
        raise UserError("--val-data is the same as --data; give other files, or use --val-fraction")
    whole = kind(
        train,
        cfg.text_field,
        cfg.encoding,
        secret,
        preferences=pairs,
        prompts=cfg.prompt_reader,
        mixes=not (secret or own),  # a source's size and loss are not for others to know
        clean=cfg.clean,
        masks=not cfg.no_mask,
        beside=train + val,
        speaker=cfg.speaker,
    )
    return [whole.of(sources) for sources in (train, val) if sources], skipped + also_skipped


def check_speaker(cfg: Config, data: Corpus, own: bool, messages: int) -> None:
    """Refuse a --speaker that no log has met, since everybody's words would be learnt."""
    if cfg.speaker not in ((), (chat_logs.PLAIN,)) and not (messages or own) and data.version > 3:
        raise chat_logs.not_a_log(data.sources[0].name)


def check_early(cfg: Config) -> None:
    """Raise the error that the ranks would raise, if the start of the data shows it. Of clients, only 0 is read."""
    with suppress(OSError):  # the ranks have the words for those
        versions = _versions_of_the_run(cfg)
        if versions - {Corpus.version} or _names_many_files([*cfg.data, *cfg.val_data]):
            return
        secret, own = bool(cfg.given(["epsilon", "noise_multiplier"])), cfg.technique == "federated"
        corpora, _ = find(cfg, secret, own, READS_PAIRS.get(cfg.objective, False), kind=_Start)
        if cfg.objective in READS_PAIRS and not (cfg.eval_only and versions):  # a score reads by its run's flags
            _read_the_start(corpora)


def _versions_of_the_run(cfg: Config) -> set[Any]:
    """The versions of the token rules in the checkpoints of --out. None stands for one that does not say."""
    states = () if cfg.overwrite else cfg.folder.glob("checkpoints/*/state.json")
    try:
        return {json.loads(path.read_bytes())["reading"]["version"] for path in states}
    except (ValueError, KeyError, TypeError):
        return {None}


def _names_many_files(names: list[str]) -> bool:
    patterns = (f"{glob.escape(name)}/**" if os.path.isdir(name) else name for name in map(os.path.expanduser, names))
    files = (path for pattern in patterns for path in glob.iglob(pattern, recursive=True))
    return any(islice(files, MOST_FILES, None))


class _Enough(Exception):
    pass


def _is_quick(source: Source) -> bool:
    """Whether a file can be read without a library that is slow to import or to run, and without the network."""
    packed = source.member or source.name.lower().endswith(".gz")
    return source.kind in ("text", "json", "table") and source.size <= MOST_BYTES / (16 if packed else 1)


class _Start(Corpus):
    """Reads only the start of the data. It stops by an exception, which skips the checks of the whole."""

    def read(self, source: Source, advance: Callable[[int], None]) -> Iterator[tuple[str, Document]]:
        if not _is_quick(source):
            raise _Enough
        advance(0)
        yield from super().read(source, advance)


def _read_the_start(corpora: list[Corpus]) -> None:
    """The validation data comes last, as it does for the ranks, but has its own share of the time."""

    def advance(count: int) -> None:
        if time.process_time() > deadline:
            raise _Enough

    for data in corpora:
        deadline = time.process_time() + MOST_SECONDS / len(corpora)
        quick_first = sorted(data.sources, key=lambda source: not _is_quick(source))
        with suppress(_Enough):
            for _, document in replace(data, sources=quick_first, masks=False).documents(advance):
                deque(() if isinstance(document, Chat) else document, maxlen=0)
                advance(0)

"""--teacher MODEL: knowledge distillation (Hinton et al.). The student learns the teacher's odds, not only the text.

    a target's loss = (1 - W) * cross-entropy + W * KL(teacher || student)

The KL is over the teacher's --teacher-top likeliest tokens and one more class for all the rest. The teacher scores
the rows before the student loads, so the two never share a card. Its scores go into the cache, in parts that are
named by their own checksum. A row's scores are found by a hash of the row, so they serve any later run that meets it.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

import checkpoint
from config import Config, ModelSpec
from control import Ranks
from data import MicroBatch
from errors import UserError, import_extra
from modeling import architecture, files, fingerprint, vocabulary
from modeling.head import Head
from objective import Course, Objective, OtherModel, Runner, in_parts, rows_of_the_run
from reading.adapters import adapter_settings
from run_files import exports, origin
from system import console, storage
from system.checksums import sha256
from tokenizing import cache
from tokenizing.mixture import JoinedRows
from tokenizing.row_records import short_hash
from tokenizing.rows import Row, Rows
from tokenizing.tokenizer import load_tokenizer, vocabulary_digest

PART_TARGETS = 2**15  # that are scored between two writes, and so the most that a kill can cost
UNLIKELY = -1e4  # stands for the log of 0, which times 0 would be NaN


@dataclass(frozen=True, kw_only=True)
class Taught(MicroBatch):
    top: Tensor  # (targets, K): the teacher's likeliest tokens
    log_probs: Tensor  # (targets, K + 1): the teacher's for each of them, and for all the rest together


def by_class(log_probs: Tensor, top: Tensor) -> Tensor:
    """The log-probabilities of the tokens in `top`, and then that of all other tokens together."""
    rest = log_probs.scatter(1, top, UNLIKELY).logsumexp(1, keepdim=True)  # 1 - their sum would round to 0
    return torch.cat([log_probs.gather(1, top), rest], 1).clamp(min=UNLIKELY)


def divergence(student: Tensor, top: Tensor, teacher: Tensor) -> Tensor:
    """Each target's KL(teacher || student), from the student's log-probabilities and the teacher's by class."""
    return (teacher.exp() * (teacher - by_class(student, top))).sum(1)


class Distillation(Objective[Taught]):
    lets_rows_share = True

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.fingerprint = ""

    def loss(self, micro: Taught, head: Head) -> Tensor:
        return head.total(self.target_losses, micro.targets, micro.top, micro.log_probs)

    def target_losses(self, logits: Tensor, targets: Tensor, top: Tensor, teacher: Tensor) -> Tensor:
        student, weight = logits.log_softmax(1), self.cfg.teacher_weight
        cross_entropy = -student.gather(1, targets[:, None])[:, 0]
        return (1 - weight) * cross_entropy + weight * divergence(student, top, teacher)

    def annotate(self, micro: MicroBatch, rows: list[Row]) -> MicroBatch:
        top, log_probs = map(torch.cat, zip(*map(self.scores_for, rows), strict=True))
        return Taught(**vars(replace(micro, loss=self.loss)), top=top.long(), log_probs=log_probs)

    def scores_for(self, row: Row) -> tuple[Tensor, Tensor]:
        return self.scores.read(short_hash(*row))

    def digests(self) -> dict[str, str]:
        return {"teacher": self.fingerprint} if self.fingerprint else {}

    def other_models(self, on_card: bool) -> list[tuple[ModelSpec, Any]]:
        cfg, name = self.cfg, str(self.cfg.teacher)
        adapter = adapter_settings(name)
        # Frozen weights in 16 bits or in 4 are what LoRA has. So the teacher gets adapters, which stay at zero.
        spec = ModelSpec(model=name, lora=adapter.get("r", 1), pin=cfg.pin, trust_remote_code=cfg.trust_remote_code)
        spec = origin.with_base(spec, f"edit base_model_name_or_path in {name}/adapter_config.json", not cfg.dry_run)
        config = architecture.configure(spec, architecture.load_config(spec), None)
        stored = architecture.quantization(config)
        quantize = "4bit" if stored == "4bit" else cfg.teacher_quantize
        if not (adapter or stored or quantize or on_card):
            return [(replace(spec, lora=None), config)]
        import_extra("peft", "--teacher")
        if quantize:
            import_extra("bitsandbytes", "--teacher-quantize")
        return [(replace(spec, quantize=quantize, lora_targets=("auto",) if adapter else ("attention",)), config)]

    def check(self, course: Course) -> None:
        with course.ranks.peers.one_per_pc_first():
            [(self.teacher, config)] = self.other_models(course.ranks.device.type == "cuda")
            tokenizer = load_tokenizer(self.teacher, advice="give --teacher a model that has its tokenizer")
        name, seq_len = self.teacher.model, course.cfg.seq_len
        if vocabulary_digest(tokenizer) != course.digests["tokenizer"]:
            raise UserError(
                f"the teacher {name} has another vocabulary than the student; choose a teacher of the same family, "
                f"or with --from-scratch give --tokenizer {console.quoted(name)}"
            )
        if (context := architecture.context(config) or seq_len) < seq_len:
            raise UserError(f"--seq-len {seq_len} is beyond the context of the teacher {name}; use {context} or less")
        self.config = config
        if (rows := vocabulary.rows_needed(self.teacher, tokenizer, 0)) > config.get_text_config().vocab_size:
            vocabulary.grow(config, rows)  # it is an adapter that has added tokens
        # Models of one family may pad their embeddings to different sizes.
        self.shared = min(each.get_text_config().vocab_size for each in (config, course.architecture))
        self.top = min(self.cfg.teacher_top, self.shared - 1)
        self.rows = JoinedRows(course.train, course.val) if course.learns_held_out else course.train
        self.needed = rows_of_the_run(course.train, course.cfg, course.done)
        self.needed += range(len(course.train), len(self.rows))
        size = console.size(self.bytes_for(self.rows, self.needed))
        weight = f"at a weight of {self.cfg.teacher_weight:g}"
        console.row("teacher", f"{name}: its {self.top} likeliest tokens, {weight}; {size} in {cache.place()}")
        if not course.cfg.dry_run:  # which downloads no weights
            self.fingerprint = fingerprint_of(self.teacher, course.ranks)

    def bytes_for(self, rows: Rows, numbers: list[int]) -> int:
        return int(rows.targets[numbers].sum()) * (8 * self.top + 4)

    def before_loading(self, course: Course, other_model: OtherModel) -> None:
        advice = "choose a smaller --teacher" if self.teacher.quantize else "add --teacher-quantize 4bit"
        self.score_what_is_new(course, partial(other_model, self.teacher, self.config, advice))

    def score_what_is_new(self, course: Course, with_the_teacher: Callable[[Callable[[Runner], None]], None]) -> None:
        peers = course.ranks.peers
        key = [self.fingerprint, self.teacher.quantize, self.top, self.shared, course.digests["data"]]
        with peers.one_per_pc_first():  # the first removes any part that is damaged
            self.scores = _Scores(key, writes=peers.local_rank == 0)
        keys = {short_hash(*self.rows[number]): number for number in self.needed}  # copies of a row count once
        lacking = peers.gather([number for key, number in keys.items() if key not in self.scores.places])
        if missing := sorted(set().union(*lacking)):
            self.scores.check_room(self.bytes_for(self.rows, missing))
            with_the_teacher(partial(self.score, self.rows, missing))
        kept = len(keys) - len(missing)
        console.row("teacher", f"has scored {console.plural(len(missing), 'row')}; {kept:,} were scored before")

    def score(self, rows: Rows, numbers: list[int], runner: Runner) -> None:
        found: list[dict[str, Tensor]] = []
        runner.loader.ranks.peers.gather()  # every rank has loaded it
        if fingerprint_of(self.teacher, runner.loader.ranks) != self.fingerprint:
            raise UserError(f"the teacher {self.teacher.model} has changed while it was loading; run the command again")

        def note(its_rows: list[Row], micro: MicroBatch, head: Head) -> Tensor:
            tops, log_probs = zip(*map(self.likeliest, head.logits()), strict=True)
            scores = {"top": torch.cat(tops).int(), "log_probs": torch.cat(log_probs)}
            scores["keys"] = torch.tensor([short_hash(*row) for row in its_rows])
            scores["counts"] = torch.tensor([int(wanted.sum()) for _, wanted in its_rows])
            found.append({name: tensor.cpu() for name, tensor in scores.items()})
            return scores["log_probs"].sum()  # only to tell whether all are finite

        ranks = runner.loader.ranks
        loader = replace(runner.loader, annotate=lambda micro, its_rows: replace(micro, loss=partial(note, its_rows)))
        at_once = max(ranks.size, int(PART_TARGETS / max(1, rows.targets[numbers].mean())))
        for some in in_parts(numbers, at_once, "teacher", "scoring", "row"):
            runner.over(rows, some, loader)
            self.scores.add(_from_all_ranks(found, ranks), ranks)
            found.clear()

    def likeliest(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        top = logits[:, : self.shared].topk(self.top).indices
        return top, by_class(logits.log_softmax(1), top)


def fingerprint_of(teacher: ModelSpec, ranks: Ranks) -> str:
    """A hash of the teacher's files, which one rank on each PC fetches and reads."""
    mine = None
    if ranks.peers.local_rank == 0:
        exports.check(Path(teacher.model))
        advice = "fetch them again, or choose another --teacher"
        files.fetch_weights(teacher.base, None, advice, teacher.revision(teacher.base))
        names = dict.fromkeys((teacher.model, teacher.base))
        mine = " ".join(str(fingerprint.of(name, teacher.revision(name))) for name in names)
    first, *others = ranks.peers.gather(mine)
    if any(other not in (None, first) for other in others):
        raise UserError("the PCs have different teachers; copy the same files to each")
    return str(first)


def _from_all_ranks(found: list[dict[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    """What the ranks have scored, joined, on each of them. The PCs share no disk, so each needs all of it."""
    mine = {name: torch.cat([scores[name] for scores in found]) for name in found[0]} if found else {}
    each = [dict(checkpoint.broadcast(lambda: iter(mine.items()), ranks, source)) for source in range(ranks.size)]
    scored = [scores for scores in each if scores]
    return {name: torch.cat([scores[name] for scores in scored]) for name in scored[0]}


class _Scores:
    """One teacher's scores for one data set, on this PC's disk."""

    def __init__(self, key: list[object], writes: bool) -> None:
        self.writes = writes  # one rank on each PC checks and writes the files
        self.folder = cache.place() / f"teacher-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the scores tell much of the text
        self.places: dict[int, tuple[Any, slice]] = {}  # by a row's key: its open part, and its targets there
        for part in sorted(self.folder.glob("*.safetensors")):
            if not writes or sha256(part) == part.stem:
                self.index(part)
            else:
                console.warn(f"{part} is damaged, so the teacher scores its rows again")
                part.unlink()

    def index(self, part: Path) -> None:
        file = safe_open(part, "pt")  # it stays mapped, so the run goes on even if the cache is deleted
        keys, counts = file.get_tensor("keys"), file.get_tensor("counts")
        for key, count, end in zip(keys.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True):
            self.places.setdefault(key, (file, slice(end - count, end)))

    def read(self, key: int) -> tuple[Tensor, Tensor]:
        file, targets = self.places[key]
        return file.get_slice("top")[targets], file.get_slice("log_probs")[targets]

    def check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise UserError(
                f"the teacher's scores need {console.size(needed)}, and the disk of {self.folder} has "
                f"{console.size(free)} free; lower --teacher-top, or name a folder on another disk in HOMETRAIN_CACHE"
            )

    def add(self, scores: dict[str, Tensor], ranks: Ranks) -> None:
        """Store new scores. All ranks call it with the same, and one on each PC writes them."""
        content = save(scores)
        part = self.folder / f"{hashlib.sha256(content).hexdigest()}.safetensors"
        if self.writes:
            with FileLock(self.folder / ".lock"):  # another run, or another PC on a shared disk, may be writing too
                (unfinished := self.folder / ".partial").write_bytes(content)
                storage.publish(unfinished, part)
        ranks.peers.gather()
        self.index(part)

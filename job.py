"""Everything that is settled before the weights are loaded. prepare.py fills it in."""

from dataclasses import dataclass, field
from typing import Any

import torch

from checkpoint import Saved
from config import Config
from control import Ranks
from modeling.derived import Derived
from objective import Course, Objective
from run_files.origin import Origin
from running.plateau import Plateau
from system.shares import Shares
from technique import Plain
from tokenizing.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Job:
    cfg: Config  # with the defaults worked out, and without the planner's choices
    derived: Derived  # how the model is built
    technique: Plain  # how the work is divided
    objective: Objective  # what is learnt
    ranks: Ranks
    saved: Saved | None  # the checkpoint to go on from
    architecture: Any  # the model's Hugging Face config
    parameters: int
    tokenizer: Any
    trained_tokenizer: str | None  # its JSON, if it was trained on the data
    end_ids: list[int]  # the tokens that end a turn, for conversations
    train: Rows
    val: Rows
    digests: dict[str, str]  # of the tokenizer and the data
    dtype: torch.dtype  # of the arithmetic
    micro_batch_size: int  # this rank's
    planned_memory: int  # this rank's, in bytes
    shares: Shares
    workers: list[list[int]]  # the ranks of each PC, or each rank alone if there is one PC
    layers: list[int]  # of each pipeline stage
    bytes_per_step: int  # that a rank sends
    micro_batch_tokens: int = 0  # what the plan allows, where conversations are counted in tokens and not in rows
    memory_budget: int = 0  # the bytes that this rank may take, of which the sampler uses what is left
    reading: dict[str, Any] = field(default_factory=dict)  # for the checkpoint: by which rules the data is read
    reread: str = ""  # if the same files may now give other tokens: "files" if each is one document, else "records"
    plateau: Plateau = field(default_factory=Plateau)  # which --epochs auto fills in as the run goes
    run_id: str = ""  # the same in all of a run's checkpoints, on whichever PC
    origin: Origin = field(default_factory=Origin)  # the fingerprints of the models and the data
    flags: dict[str, Any] = field(default_factory=dict)  # those that the user gave, for --resume and flags.txt

    @property
    def course(self) -> Course:
        done = self.saved.state["step"] if self.saved else 0
        given = self.cfg, self.ranks, self.train, self.val, self.tokenizer, self.architecture, self.digests
        return Course(*given, done, self.plateau.learns_held_out, self.end_ids)

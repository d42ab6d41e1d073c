"""An objective says what is learnt. It never asks how the work is divided: that is the technique's business.

A file in objectives/ has a subclass of `Objective` with the answers that differ from cross-entropy's, and a flag in
config.py chooses it. Nothing else reads its flags. Most need only `loss`; the tutorial adds one in a few lines.
Every rank makes the same calls, in the order of this file.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NoReturn, Protocol, TypeVar

import numpy as np
from torch import Tensor

from config import Config, ModelSpec
from control import Ranks
from data import Batch, Loader, MicroBatch, epoch_order, steps_per_epoch
from errors import Stopped, UserError
from model import LanguageModel
from modeling.drawing import Drawing
from modeling.head import Head
from modeling.sampling import Request
from planning.records import ModelProfile, RowProfile
from run_files.measures import LOSS
from system import console
from system.console import plural
from tokenizing.rows import Row, Rows, StepRows

Item = TypeVar("Item")


@dataclass(frozen=True)
class Course:
    """What the run learns from."""

    cfg: Config  # with the defaults worked out
    ranks: Ranks
    train: Rows
    val: Rows
    tokenizer: Any
    architecture: Any  # the model's Hugging Face config
    digests: dict[str, str]  # of the tokenizer and the data
    done: int = 0  # the steps that the run has taken before this command
    learns_held_out: bool = False  # whether its last steps will train on `val` too
    end_ids: Sequence[int] = ()  # the tokens that end a turn

    @property
    def reply_ends(self) -> set[int]:
        """The tokens at which the sampler ends a reply."""
        own = self.architecture.get_text_config().eos_token_id or []
        return {*self.end_ids, self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])}

    def request(self, prompt: np.ndarray, key: tuple[int, ...]) -> Request:
        """Ask for a reply of at most --reply-tokens, which must fit in a row with its prompt."""
        return Request(prompt.tolist(), min(self.cfg.reply_tokens, self.cfg.seq_len + 1 - len(prompt)), key)


@dataclass(frozen=True)
class Runner:
    """Runs a model without gradients, in whatever way it is split."""

    model: LanguageModel  # this rank's part of it
    loader: Loader  # with no objective's changes
    run: Callable[[Loader, Rows], float]  # all ranks call it; gives the micro-batches' losses over the rows' targets
    # All ranks call this too, and each gets every reply. Only an objective that makes rows has it.
    replies: Callable[[Sequence[Request], Drawing], list[list[int]]] | None = None

    def over(self, rows: Rows, numbers: Sequence[int], loader: Loader) -> float:
        """Send each of these rows through the model once. Its loss is computed on one of the ranks."""
        if not math.isfinite(loss := self.run(replace(loader, only=numbers), rows)):
            raise UserError(
                "the scores before the first step are not finite; try --precision fp32, or check the weights"
            )
        return loss


def in_parts(items: Sequence[Item], at_once: int, label: str, doing: str, noun: str) -> Iterator[Sequence[Item]]:
    """Yield so many at a time, and say now and then how far the work has come."""
    shown = -math.inf
    for done in range(0, len(items), at_once):
        if time.monotonic() > shown + console.PLAIN_SECONDS:
            shown = time.monotonic()
            total = plural(len(items), noun)
            console.row(label, f"{doing}: {done:,} of {total}" if done else f"{doing} {total}")
        yield items[done : done + at_once]


class OtherModel(Protocol):
    def __call__(self, spec: ModelSpec, config: Any, advice: str, work: Callable[[Runner], None]) -> None:
        """Load the model that `spec` names, split as it needs to be, for as long as `work` takes.

        `config` is its Hugging Face config, and `advice` is what to tell the user if it does not fit.
        """


Micro = TypeVar("Micro", bound=MicroBatch)  # the kind of micro-batch that an objective's loss is given


class Objective(Generic[Micro]):
    name = ""  # its tensors in a checkpoint are named name/...
    reads_pairs = False  # whether a row is a chosen and a rejected answer, and not one text
    mean_over_rows = False  # whether the summed loss is divided by the rows, and not by the targets
    scores_text = True  # whether the validation loss is the cross-entropy, so that it has a perplexity
    measure = LOSS  # what the screen makes of that loss
    failure: str | None = None  # the error with which the run ends, once it has saved
    lr_factor = 1.0  # of the default learning rate
    low_enough = 0.0  # --epochs auto cools down once the held-out loss is below this, even if it still falls
    compiles = True  # whether the planner may choose torch.compile
    logit_copies = 4  # of a chunk of logits, in fp32, that autograd holds within Head.total

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Objective, method)

    @property
    def makes_rows(self) -> bool:
        return self.overrides("make_rows")

    @property
    def has_nothing_left(self) -> bool:
        """Whether more steps would teach nothing. The run is then evaluated, and finishes as by --early-stop."""
        return False

    @property
    def needs_whole_steps(self) -> bool:
        """Whether a step's rows depend on each other, so that they cannot be trained apart."""
        return self.mean_over_rows or any(map(self.overrides, ("make_rows", "before_step", "step_metrics")))

    @property
    def lets_rows_share(self) -> bool:
        """Whether a prefix may be computed once for several rows. A loss that goes by the targets' order allows it."""
        return not any(map(self.overrides, ("loss", "annotate", "loader", "before_step")))

    # Before any weights load.

    def check_without_a_run(self) -> None:
        """Refuse --eval-only of a bare model, if this objective's loss has no meaning for one."""

    def check(self, course: Course) -> None:
        """Refuse what this objective cannot do, and print its own rows of the banner."""

    def other_models(self, on_card: bool) -> list[tuple[ModelSpec, Any]]:
        """The models that `before_loading` will run, each with its Hugging Face config, so that --cards plans them."""
        return []

    def row_profile(self, profile: RowProfile) -> RowProfile:
        """What the planner must know of the rows that will be trained on, from the profile of the data's."""
        return profile

    def profile(self, profile: ModelProfile) -> ModelProfile:
        """The model's profile with what this objective adds to its memory."""
        own_loss, texts = self.overrides("loss"), 2 if self.reads_pairs else 1
        copies = self.logit_copies if own_loss else 0
        return replace(profile, texts_in_a_row=texts, logit_copies=copies, fuses_loss=not own_loss)

    def describe_batch(self, width: str) -> str:
        """A step's rows, in the banner's words."""
        rows = plural(self.cfg.batch_size, "pair" if self.reads_pairs else "row")
        return f"{rows} of twice {width}" if self.reads_pairs else f"{rows} of {width}"

    def before_loading(self, course: Course, other_model: OtherModel) -> None:
        """Do the work that needs the cards to itself."""

    def digests(self) -> dict[str, str]:
        """Hashes of this objective's own inputs, which must be the same on every PC and on a resume."""
        return {}

    # Around the steps.

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Take back what `state` gave, if the run goes on from a checkpoint."""

    def before_first_step(self, course: Course, runner: Runner) -> None:
        """Use the starting model. Any checkpoint's weights are loaded after this."""

    def make_rows(self, step: int, numbers: list[int], course: Course, runner: Runner) -> StepRows:
        """Make the rows to train on from a step's rows of the data, with the weights as they are now.

        All ranks must return the same. The rows are then divided between them as any others are.
        """
        raise NotImplementedError

    def validate(self, rows: Rows, course: Course, runner: Runner) -> float:
        """The validation loss, for an objective that makes rows."""
        raise NotImplementedError

    def give_up(self, reason: str) -> NoReturn:
        """End the run with an error, after a save. All ranks call it."""
        self.failure = reason
        raise Stopped

    def before_step(self, batch: Batch, course: Course, runner: Runner) -> None:
        """Look at a step's rows, before their gradients are computed."""

    def loader(self, loader: Loader) -> Loader:
        """The loader of the training rows."""
        return replace(loader, annotate=self.annotate, mean_over_rows=self.mean_over_rows)

    def validation_loader(self, loader: Loader) -> Loader:
        return loader if self.scores_text else self.loader(loader)

    def annotate(self, micro: MicroBatch, rows: list[Row]) -> MicroBatch:
        """Give a micro-batch of these rows its loss, and any tensors that the loss needs. This runs on the host."""
        return replace(micro, loss=self.loss) if self.overrides("loss") else micro

    def loss(self, micro: Micro, head: Head) -> Tensor:
        """A micro-batch's summed loss. A sum, and not a mean, is the same however a batch is divided."""
        return head.cross_entropy(micro.targets)

    def validation_count(self, rows: Rows) -> int:
        """What the summed validation loss of these rows is divided by."""
        by_row = self.makes_rows or (self.mean_over_rows and not self.scores_text)
        return len(rows) if by_row else int(rows.targets.sum())

    def val_cost(self, rows: Rows) -> float:
        """The work for one of these held-out rows, against that of a training row's forward."""
        return 1.0

    def step_metrics(self, ranks: Ranks) -> dict[str, float]:
        """More numbers for the step's row of the log."""
        return {}

    def after_evaluation(self, ranks: Ranks) -> None:
        """Gather from the ranks what `facts` is to say of the evaluation that has just ended."""

    def facts(self) -> dict[str, float]:
        """More numbers for an evaluation's row and for the summary. The screen shows those whose names begin val_."""
        return {}

    def in_words(self, loss: float) -> str:
        return f"{self.measure.held_out} {self.measure.from_loss(loss):.4f}"

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for this objective. It is the same on every rank."""
        return {}


def rows_of_the_run(rows: Rows, cfg: Config, after: int = 0) -> list[int]:
    """List the rows that the run will train on, from the step after `after` up to --max-steps."""
    met = np.zeros(len(rows), dtype=bool)
    for numbers in rows_by_epoch(rows, cfg, after, cfg.max_steps):
        met[numbers] = True
        if met.all():
            break
    return list(np.flatnonzero(met).tolist())


def rows_by_epoch(rows: Rows, cfg: Config, after: int, until: int) -> Iterator[np.ndarray]:
    """Yield the rows of the steps in that range, in their order, an epoch at a time."""
    steps = steps_per_epoch(rows, cfg.batch_size)
    for epoch in range(after // steps, math.ceil(until / steps)):
        first, last = (max(0, step - epoch * steps) * cfg.batch_size for step in (after, until))
        yield epoch_order(rows, cfg.seed, epoch)[first:last]

"""--eval-only: which model and which rows it means. running/score.py measures them."""

from dataclasses import fields, replace
from pathlib import Path

from checkpoint import Saved
from config import Config, path_flags, spelling
from control import Peers, Ranks
from errors import UserError
from flags import command_line, run_flags
from flags.arguments import REWARDS
from flags.checks import SELF
from objective import Objective
from reading.sources import RUN_MARKER
from running import identity
from running.plateau import Plateau
from running.score import OF_THE_LOSS, holds_out_alike, names_the_runs_files
from system import console
from technique import Plain
from tokenizing.rows import Rows, all_rows, split_rows
from tokenizing.tokens import Tokens

# What makes the run's model the same again. Only the person at the keyboard can trust its code.
OF_THE_MODEL = {item.name for item in fields(Config) if item.metadata.get("group") == "model"} | {
    "lean",
    "seq_len",
    "seed",
}
OF_THE_MODEL -= {"trust_remote_code", "dropout"}
HOW_READ = {*OF_THE_LOSS, "data_weights", "clean", "no_mask"}  # taken from the run for its own files, and for no others
OF_THE_DATA = {"data", "val_data", "val_fraction", "text_field", "encoding", *HOW_READ}
# A score has no use for these, so it goes on without them, and nothing after this file needs to ask why.
ONLY_FOR_TRAINING = (
    "teacher",
    "teacher_system",
    "teacher_weight",
    "teacher_top",
    "teacher_quantize",
    "early_stop",
    "keep",
)
OF_THE_REPLIES = ("replies", "reply_tokens")


def flags_of_the_run(technique: Plain, objective: Objective, saved: Saved | None) -> Config:
    """The flags given, completed by the run's own, so that --out and a file are all that has to be typed."""
    defaults = {name: getattr(Config, name) for name in ONLY_FOR_TRAINING}
    defaults |= {} if technique.cfg.reward else {name: getattr(Config, name) for name in OF_THE_REPLIES}
    cfg = replace(technique.cfg, **defaults)
    if not saved:
        objective.check_without_a_run()
        if Path(cfg.model, RUN_MARKER).exists() and not Path(cfg.model, "config.json").exists():
            raise UserError(f"{cfg.model} is a run's folder; give it as --out, or name a model inside it")
        if cfg.out and "model" not in cfg.typed_flags:
            raise UserError(f"there is no run in {cfg.folder}; check --out, or name the model to score with --model")
        return cfg
    old, given, unset = saved.state["settings"], identity.settings(cfg), identity.settings(Config())
    if not cfg.data and not holds_out_alike(technique, old):
        raise UserError(f"the run in {cfg.folder} is private or federated; name the file to score with --val-data")
    if not cfg.data and old.get("teacher") == SELF:
        raise UserError(f"the run in {cfg.folder} has learnt from prompts; name conversations to score with --val-data")
    located = run_flags.recorded(cfg.folder, path_flags()) or {}  # its paths hold from any folder
    paths = {"model", "base_model", "tokenizer", "chat_template", *([] if old["federated"] else ["data", "val_data"])}
    old = old | {name: located[name] for name in paths & located.keys()}
    may_differ = {*identity.PER_PC, *OF_THE_DATA, *([] if old["from_scratch"] else ["seq_len"])}
    taken = {"out": str(cfg.folder)}
    of_the_data = OF_THE_DATA if not cfg.data else HOW_READ if names_the_runs_files(cfg, saved) else set()
    for name in sorted((OF_THE_MODEL | {"chat_template", "system", "speaker"} | of_the_data) & old.keys()):
        if given[name] == unset[name]:
            taken[name] = old[name]
        elif given[name] != old[name] and name not in may_differ:
            raise UserError(f"the run in {cfg.folder} has {spelling(name)} {identity.shown(old[name])}; drop that flag")
    if old.get("reward") and (cfg.reward or not cfg.data):
        if not cfg.reward and (code := set(old["reward"]) - {*REWARDS}):
            raise UserError(
                f"a score of the run in {cfg.folder} would run the code in {min(code)}; name it in --reward"
            )
        taken |= {name: old[name] for name in ("reward", *OF_THE_REPLIES) if given[name] == unset[name]}
    if cfg.val_fraction is not None:
        taken.pop("val_data", None)
    whole = replace(cfg, **command_line.frozen(taken))
    if not cfg.data and saved.state["origin"].get("data") and not names_the_runs_files(whole, saved):
        raise UserError(
            f"{identity.shown([*whole.data, *whole.val_data])} has changed since the run in {cfg.folder} read it; "
            "restore it, or name the file to score with --val-data"
        )
    return whole


def how_to_read(cfg: Config, saved: Saved | None, peers: Peers) -> tuple[Saved | None, bool]:
    """The checkpoint whose rules for tokens apply, if any, and whether --seq-len is fixed. All ranks call it."""
    if not saved:
        return None, bool(cfg.seq_len)
    if peers.from_rank_0(lambda: names_the_runs_files(cfg, saved)):
        return saved, True
    # A score of other text should compare with any other run's. It may exceed the run's rows, if the model allows.
    return None, "seq_len" in cfg.typed or cfg.from_scratch


def rows_to_score(
    technique: Plain, ranks: Ranks, saved: Saved | None, encoded: list[Tokens], seq_len: int, fraction: float | None
) -> tuple[Rows, Rows]:
    """The rows to score: all of the file, but only its held-out part if asked, or if the run trained on the rest."""
    cfg, old, holds_out = technique.cfg, saved.state["settings"] if saved else {}, bool(fraction)
    # A federated run keeps no hash of its data, and only client 0 knows the names.
    same_files = ranks.peers.from_rank_0(lambda: saved and not old["val_data"] and names_the_runs_files(cfg, saved))
    if saved and fraction is None and not cfg.val_data and not old["val_data"] and holds_out_alike(technique, old):
        digest = saved.state["identity"].get("data")
        trained_on_it = digest == encoded[0].info["digest"] if digest else same_files
        holds_out, fraction = trained_on_it and old["val_fraction"] != 0, old["val_fraction"]
    if holds_out and saved and same_files and Plateau(**saved.state["plateau"]).spends_held_out:
        raise UserError(
            f"the run in {cfg.folder} has learnt every row, so none is held out; "
            "name another file with --val-data, or score its training data with --val-fraction 0"
        )
    if holds_out:
        console.row("scoring", "only the part that is held out; --val-fraction 0 scores all of it")
        train, val = split_rows(encoded[0], None, seq_len, fraction, cfg.data_weights, technique.secret_data)
    else:
        train = val = all_rows(encoded[-1], seq_len)
    if not val.targets.sum():
        raise UserError("there is nothing to score; give a longer file, or --val-fraction 0")
    if encoded[-1].info.get("truncated"):
        fix = "drop the privacy flags" if not encoded[-1].info["chat"] else "raise it"
        console.warn(f"what lies beyond --seq-len {seq_len} in a document is not scored; {fix} to score all")
    return train, val

"""A run whose data has grown or changed cannot go on. A new one can, from its model, and this works out the command."""

from itertools import count
from pathlib import Path

from config import SIZED
from errors import UserError
from flags import flag_file
from job import Job
from run_files import exports
from running import export, identity
from running.summary import training_command
from system import console, storage

# The run's model has these built in.
_OF_THE_MODEL = {"model", "base_model", "pin", "from_scratch", "layers", "heads", "width", "tokenizer", "add_tokens"}
_OF_THE_MODEL |= {"size", "mlp_width", "lora", "lora_alpha", "lora_targets"}


def refuse(job: Job) -> None:
    """Refuse a resume in which only the data differs. identity.py refuses any other change, and names them all."""
    saved, peers = job.saved, job.ranks.peers
    if not saved or job.technique.own_data:
        return
    if peers.from_rank_0(lambda: identity.differing(saved.state["identity"], job.digests) == ["data"]):
        try:
            identity.check_inputs(job)
        except UserError as error:
            raise UserError(f"{error}{peers.from_rank_0(lambda: _way_on(job))}") from None


def _way_on(job: Job) -> str:
    """The end of the error: the command for a new run from this one's model."""
    assert job.saved
    run, state = job.cfg.folder.absolute(), job.saved.state
    start = run / ("adapter" if state["settings"]["lora"] else "model")
    if not storage.ours(start) or exports.behind_its_run(start):  # it was killed before it could export
        try:
            export.export_checkpoint(Path(job.saved.path), run, False, None, job.cfg.trust_remote_code)
        except UserError:
            return ""
    new = next(path for number in count(2) if not (path := run.with_name(f"{run.name}-{number}")).exists())
    chosen = {name: state["settings"][name] for name in SIZED} if job.cfg.size else {}
    chosen.pop("warmup_steps", None)  # the new run has another length
    flags = {name: value for name, value in (chosen | job.flags).items() if name not in _OF_THE_MODEL}
    flags |= {"trust_remote_code": True} if job.cfg.trust_remote_code else {}
    if start.name == "adapter" and job.origin.base and job.origin.base.paths:  # it may have moved
        flags |= {"base_model": console.nearby(Path(job.cfg.base).resolve())}
    words = flag_file.words_of({"model": console.nearby(start), **flags, "out": console.nearby(new)})
    return f"; or go on from its model, with the data as it is now: {training_command(*words)}"

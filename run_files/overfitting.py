"""Whether a run's last step is clearly worse than its best, which every command that takes the run then says."""

from pathlib import Path

from run_files import measures
from run_files.exports import best_exports
from system import checksums, console

CLEARLY = 0.05  # nats


def notice(run: Path) -> str | None:
    summary, best = checksums.read_record(run / "summary.json"), best_exports(run)
    last, lowest = summary.get("val_loss"), summary.get("best_val_loss")
    if not (best and isinstance(last, float) and isinstance(lowest, float) and last > lowest + CLEARLY):
        return None
    measure = measures.of_row(summary)
    return (
        f"this run has overfitted: its {measure.held_out} {measure.worsened} from {measure.from_loss(lowest):.4f} at "
        f"step {summary['best_step']} to {measure.from_loss(last):.4f}; for that earlier step, name "
        f"{console.quoted(best[0])}"
    )

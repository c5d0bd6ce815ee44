"""What a new plan outdates in its folder, so that nobody launches the old one by mistake."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

PLAN = "plan.json"
OF_A_PLAN = PLAN, "front.csv", "report.html", "placement-*.json"
MADE_FROM_A_PLAN = "launch/**/*", "replay.json", "schedule.json", "schedule.csv", "schedule.html"


def outdated(out: Path, new: Mapping[str, bytes], recorded: Collection[str], inputs: Collection[Path]) -> list[str]:
    """The old plan's files and all that was made from it, the user's own in launch/ included. Empty if nothing was.

    `recorded` names the files that moeplan is known to have written. The new plan's inputs stay where they are.
    """
    had_plan = (out / PLAN).is_file()
    if PLAN not in new or (had_plan and (out / PLAN).read_bytes() == new[PLAN]):
        return []

    def found(patterns: Iterable[str]) -> list[str]:
        paths = (path for pattern in patterns for path in sorted(out.glob(pattern)))
        files = {path.relative_to(out).as_posix(): path for path in paths if path.is_symlink() or path.is_file()}
        return [name for name, path in files.items() if name in new or path.resolve() not in inputs]

    made = found(MADE_FROM_A_PLAN)
    would_stay = [name for name in made if name not in new and (had_plan or name in recorded)]
    return made + found(OF_A_PLAN) if would_stay else []

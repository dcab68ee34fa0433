"""What a method has reported of its objects, kept so that every later run says it again."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from blockpredict.plans import Plan
from blockpredict.runfolder.folder import state_folder
from blockpredict.storage.files import replace_file, stopping_if_unwritable


def store_report(plan: Plan, time: int, texts: Sequence[str]) -> None:
    """Replace the report of a time point."""
    file = _folder(plan) / f"{time}.txt"
    with stopping_if_unwritable():
        if texts:
            file.parent.mkdir(exist_ok=True)
            replace_file(file, "\n".join(texts).encode(), durable=True)
        else:
            file.unlink(missing_ok=True)


def stored_report(plan: Plan) -> Iterator[str]:
    """Yield the report of the first time point that has one, and say how many more do."""
    times = sorted(int(file.stem) for file in _folder(plan).glob("[0-9]*.txt"))
    for time in times[:1]:
        at = f"At t {time}: " * bool(plan.time_points)
        lines = (_folder(plan) / f"{time}.txt").read_text("utf-8").splitlines()
        yield from (at + line for line in lines)
    if len(times) > 1:
        yield f"Objects may also be split at {len(times) - 1:,} later time point(s)."


def _folder(plan: Plan) -> Path:
    return state_folder(plan) / "reports"

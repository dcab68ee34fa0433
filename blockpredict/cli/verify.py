"""`verify`: the checks, and what they found."""

import contextlib
from collections.abc import Callable, Iterable

import rich.progress

from blockpredict.cli.terminal import console, say, say_rows
from blockpredict.config import Config
from blockpredict.errors import RefusedError
from blockpredict.runfolder.locks import holding_locks
from blockpredict.tools.verify import Finding, Verifier
from blockpredict.volumes.sources import Sources

_MOST_SHOWN = 50


def show_verification(config: Config, sample: int, every_block: bool, repair: bool) -> bool:
    """Verify, and return True if the output is complete and no damage was found."""
    is_whole, verdict = verify_job(config, Sources(config), sample, every_block, repair, say_rows)
    say(verdict)
    return is_whole


def verify_job(
    config: Config,
    sources: Sources,
    sample: int,
    every_block: bool,
    repair: bool,
    show: Callable[[list[tuple[str, str]]], None],
) -> tuple[bool, str]:
    """Verify, and pass findings to `show`. Return whether the job is whole, and the verdict."""
    verifier = Verifier(config, sources)
    marks, damaged = verifier.marks, dict[tuple[int, int], Finding]()

    def collect(findings: Iterable[Finding], total: int | None, what: str) -> None:
        count, terminal = 0, console()
        shown = rich.progress.track(
            findings,
            "Verifying",
            total,
            console=terminal,
            transient=True,
            disable=not terminal.is_terminal,
        )
        for finding in shown:
            count += 1
            if finding.damage:
                damaged.setdefault((finding.stage, finding.index), finding)
        show([("Checked", f"{count:,} block(s) against {what}")])

    with holding_locks(config) if repair else contextlib.nullcontext():
        if every_block:
            total = sum(int(marks.done(stage).sum()) for stage in verifier.checked_stages)
            collect(verifier.against_checksums(), total, "their checksums")
        suspects = verifier.suspects() if repair else []
        if suspects and not every_block:
            collect(verifier.suspects_against_checksums(), None, "their checksums, as found before")
        unexplained = [i for stage, i in suspects if stage == 0 and (0, i) not in damaged]
        source = "the input" if config.segment else "the model"
        check = verifier.against_input if config.segment else verifier.against_model
        try:
            if sample or unexplained:
                collect(check(sample, unexplained), None, source)
        except RefusedError as error:
            if not (every_block or damaged):
                raise
            sample = 0
            show([("Warning", f"No block was checked against {source}. {error}")])
        for (stage, index), finding in sorted(damaged.items())[:_MOST_SHOWN]:
            show([("Damaged", f"{marks.stages[stage].describe_block(index)}: {finding.damage}")])
        if len(damaged) > _MOST_SHOWN:
            show([("Damaged", f"and {len(damaged) - _MOST_SHOWN:,} more")])
        if repair and damaged:
            verifier.repair(list(damaged.values()))
        elif damaged:
            verifier.remember(list(damaged.values()))

    left = sum(int(marks.left(stage.number).sum()) for stage in marks.stages)
    if damaged and repair:
        verdict = f"{len(damaged):,} damaged block(s) are marked as not done. `run` redoes them."
    elif damaged:
        verdict = f"{len(damaged):,} block(s) are damaged. Verify with --all --repair, then `run`."
    elif left:
        verdict = f"No damage was found, but the run is incomplete: {left:,} block(s) are left."
    else:
        verdict = f"No damage was found{'' if sample else ', by checksums alone'}."
    return not (damaged or left), verdict

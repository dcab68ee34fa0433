"""Measures overheads and scaling, and prints a Markdown table. Run it on an idle machine."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.environments import WORK_FOLDER, set_up
from benchmarks.limits import (
    blank_space,
    bookkeeping,
    flips,
    many_jobs,
    overheads,
    resampling,
    scale,
    segmenting,
)

MEASURES = {
    "start": overheads.first_pass,
    "busy": overheads.device_share,
    "copy": overheads.free_model,
    "channels": overheads.free_channels,
    "sections": overheads.by_section,
    "mask": overheads.masked_share,
    "blank": blank_space.three_quarters_blank,
    "useful": overheads.useful_arithmetic,
    "flips": flips.four_against_one,
    "resample": resampling.against_a_copy,
    "commands": bookkeeping.small_commands,
    "million": bookkeeping.million_blocks,
    "search": bookkeeping.search_for_changes,
    "tenfold": scale.ten_times_the_volume,
    "length": scale.ten_times_the_block,
    "workers": scale.many_workers,
    "files": many_jobs.small_files,
    "volumes": many_jobs.small_volumes,
    "jobs": many_jobs.ten_thousand_jobs,
    "components": segmenting.components,
    "agglomerate": segmenting.agglomerate,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    options = parser.parse_args()
    set_up()
    print(f"Hardware: {report.hardware()}\n\n| Measure | Result |\n|---|---|", flush=True)
    for name in options.only:
        with tempfile.TemporaryDirectory(prefix=f"{name}-", dir=WORK_FOLDER) as folder:
            for measure, result in MEASURES[name](Path(folder)):
                print(f"| {measure} | {result} |", flush=True)


if __name__ == "__main__":
    main()

"""Times `blockpredict run` against a bare loop, its peers, tuned scripts and its last release.

Each row of its tables is one whole command, start-up included. Run it on an idle machine.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.best_tiles import BEST_TILES
from benchmarks.entries import PEERS, SETTINGS, TUNED, Blockpredict, Entry, Script, Tiling
from benchmarks.environments import RELEASE, WORK_FOLDER, set_up
from benchmarks.jobs import JOBS, Job
from benchmarks.materials import materials_of
from benchmarks.measuring import ContestantError, Result, Runner
from benchmarks.tile_search import search

CONTESTANTS = ("bare", "release", *SETTINGS, *PEERS, *TUNED)
_WITH_TILES = {*PEERS, *TUNED}
# volara truncates where the rest round, and sums in another order can tip a rounding.
_FLOAT32_TOLERANCE = 1


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, help="default: all; gpu only where there is one"
    )
    parser.add_argument(
        "--contestants",
        nargs="+",
        choices=CONTESTANTS,
        help=f"run in this order, and compared with the first. {', '.join(SETTINGS)} are "
        f"blockpredict, and release is {RELEASE}. Default: each job's own",
    )
    parser.add_argument(
        "--tiles",
        nargs="+",
        choices=("usual", "best"),
        default=("usual", "best"),
        help="which rows each peer gets, if it is not tuned",
    )
    parser.add_argument(
        "--search", action="store_true", help="find the peers' best tiles anew (slow)"
    )
    parser.add_argument(
        "--repeats", type=int, default=1, help="run everything this often, and keep the fastest"
    )
    parser.add_argument(
        "--shape", nargs=3, type=int, help="another volume, in multiples of the net's step"
    )
    parser.add_argument(
        "--prepare", action="store_true", help="only install the contestants and write the inputs"
    )
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.jobs and "gpu" in options.jobs and not has_gpu:
        parser.error("the gpu job needs a CUDA device, and torch sees none")
    options.jobs = options.jobs or [name for name in JOBS if name != "gpu" or has_gpu]
    for name in options.jobs:
        # A peer with no searched tile would make an unfair row.
        if unfit := set(options.contestants or ()) & _WITH_TILES - BEST_TILES.get(name, {}).keys():
            parser.error(f"{', '.join(sorted(unfit))} can't run the {name} job. Choose --jobs")
    return options


def entries_for(runner: Runner, options: argparse.Namespace) -> list[Entry]:
    job = runner.materials.job
    names = options.contestants or job.contestants
    peers = [name for name in names if name in _WITH_TILES]
    best = search(runner, peers) if options.search and peers else BEST_TILES.get(job.name, {})
    entries: list[Entry] = []
    for name in names:
        if name in peers:
            tilings = {"usual": Tiling(job.usual_tile), "best": best[name]}
            kinds = ["best"] if name in TUNED else options.tiles
            entries += [Script.of(job, name, f"{kind} tile", tilings[kind]) for kind in kinds]
        elif name == "bare":
            entries.append(Script.of(job, "bare loop", "float32", Tiling(job.usual_tile)))
        else:
            entries.append(
                Blockpredict("default", RELEASE) if name == "release" else Blockpredict(name)
            )
    for entry in entries:
        entry.warm_up()  # installs it: a failure should not wait until minutes have been spent
    if any(name.startswith("openvino") for name in names):
        _ = runner.materials.onnx_net
    return entries


def run_job(job: Job, options: argparse.Namespace) -> bool:
    """Print the job's table. Return False if a contestant failed or differs from the first."""
    results: dict[Entry, Result] = {}
    sound = True
    with tempfile.TemporaryDirectory(prefix=f"{job.name}-", dir=WORK_FOLDER) as folder:
        runner = Runner(materials_of(job), Path(folder))
        entries = entries_for(runner, options)
        if options.prepare:
            return True
        # Whole rounds, so that a slow period on the machine can't hit all runs of one entry.
        for entry in entries * options.repeats:
            label = f"{job.name}: {entry.name}, {entry.variant}"
            try:
                result = runner.run(entry)
            except ContestantError as error:
                print(f"{label} failed: {error}", file=sys.stderr)
                sound = False
                continue
            print(f"{label}: {result.seconds:.1f} s, off by {result.difference}", file=sys.stderr)
            reference = next(iter(results), entry)
            exact = job.device == "cpu" and entry.is_exact(job) and reference.is_exact(job)
            if exact and result.difference > _FLOAT32_TOLERANCE:
                print(f"{label} is off by up to {result.difference}", file=sys.stderr)
                sound = False
            earlier = results.get(entry, result)
            results[entry] = dataclasses.replace(
                min(result, earlier, key=lambda r: r.seconds),
                difference=max(result.difference, earlier.difference),
            )
    if results:
        print(f"\n{report.table(job, list(results.values()))}", flush=True)
    return sound


def main() -> int:
    options = parse_options()
    set_up()
    print(f"Hardware: {report.hardware()}", flush=True)
    shape = {"shape": tuple(options.shape)} if options.shape else {}
    sound = [run_job(dataclasses.replace(JOBS[name], **shape), options) for name in options.jobs]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Times `blockpredict run` against a bare loop and its peers, and prints Markdown tables.

Each row is one whole command, start-up included. Run it on an idle machine.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.best_tiles import BEST_TILES
from benchmarks.entries import PEERS, PRECISIONS, Blockpredict, Entry, Script, Tiling, bare_loop
from benchmarks.environments import WORK_FOLDER, peer_python
from benchmarks.jobs import JOBS, Job
from benchmarks.materials import write_materials
from benchmarks.measuring import ContestantError, Result, Runner
from benchmarks.tile_search import search

CONTESTANTS = ("bare", *PRECISIONS, *PEERS)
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
        default=CONTESTANTS,
        help="float32 and bfloat16 are blockpredict. The bare loop always runs, as the reference",
    )
    parser.add_argument(
        "--tiles",
        nargs="+",
        choices=("usual", "best"),
        default=("usual", "best"),
        help="which rows each peer gets",
    )
    parser.add_argument(
        "--search", action="store_true", help="find the peers' best tiles anew (slow)"
    )
    parser.add_argument(
        "--repeats", type=int, default=1, help="run everything this often, and keep the fastest"
    )
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.jobs and "gpu" in options.jobs and not has_gpu:
        parser.error("the gpu job needs a CUDA device, and torch sees none")
    options.jobs = options.jobs or [name for name in JOBS if name != "gpu" or has_gpu]
    return options


def entries_for(runner: Runner, options: argparse.Namespace) -> list[Entry]:
    job = runner.materials.job
    entries: list[Entry] = [bare_loop(job)]
    entries += [Blockpredict(name) for name in PRECISIONS if name in options.contestants]
    # No tiles have been searched for the peers on a GPU, so a row there would be unfair.
    peers = [name for name in PEERS if name in options.contestants and job.device == "cpu"]
    for peer in peers:
        peer_python(peer)  # a failed install should not wait until minutes have been spent
    best = search(runner, peers) if options.search and peers else BEST_TILES.get(job.name, {})
    for peer in peers:
        tilings = {"usual": Tiling(job.usual_tile), "best": best[peer]}
        entries += [Script(peer, f"{kind} tile", tilings[kind]) for kind in options.tiles]
    return entries


def run_job(job: Job, options: argparse.Namespace) -> bool:
    """Print the job's table. Return False if a contestant failed or differs from the bare loop."""
    results: dict[Entry, Result] = {}
    sound = True
    with tempfile.TemporaryDirectory(prefix=f"{job.name}-", dir=WORK_FOLDER) as folder:
        runner = Runner(write_materials(job, Path(folder)), Path(folder))
        entries = entries_for(runner, options)
        # Whole rounds, so that a slow period on the machine can't hit all runs of one entry.
        for entry in entries * options.repeats:
            label = f"{job.name}: {entry.name}, {entry.variant}"
            try:
                result = runner.run(entry)
            except ContestantError as error:
                print(f"{label} failed: {error}", file=sys.stderr)
                if entry is entries[0]:
                    return False
                sound = False
                continue
            print(f"{label}: {result.seconds:.1f} s", file=sys.stderr)
            exact = job.device == "cpu" and entry.variant != "bfloat16"
            if exact and result.difference > _FLOAT32_TOLERANCE:
                print(f"{label} is off by up to {result.difference}", file=sys.stderr)
                sound = False
            earlier = results.get(entry, result)
            results[entry] = dataclasses.replace(
                min(result, earlier, key=lambda r: r.seconds),
                difference=max(result.difference, earlier.difference),
            )
    print(f"\n{report.table(job, list(results.values()))}", flush=True)
    return sound


def main() -> int:
    options = parse_options()
    WORK_FOLDER.mkdir(exist_ok=True)
    print(f"Hardware: {report.hardware()}", flush=True)
    sound = [run_job(JOBS[name], options) for name in options.jobs]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())

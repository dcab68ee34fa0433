"""`view`: prints the viewer's address, and refreshes it until Ctrl-C."""

import contextlib
import socket
import time
from urllib.parse import urlsplit

from pydantic import ValidationError

from blockpredict.cli.terminal import say, say_rows
from blockpredict.config import Config, VolumeConfig
from blockpredict.errors import RefusedError
from blockpredict.jobs.job import Jobs
from blockpredict.scheduler.interrupts import Interrupted
from blockpredict.tasks.task import sources_of
from blockpredict.tools.layers import further_layer
from blockpredict.tools.viewer import Viewer
from blockpredict.volumes.alignment import oriented
from blockpredict.volumes.opening import open_volume

_REFRESH_SECONDS = 5
_MOST_JOBS = 40


def show_view(jobs: Jobs, port: int | None, paths: tuple[str, ...]) -> int:
    """Serve the viewer until a signal arrives, and return the exit code."""
    config, shown, notes = _of_one_input(jobs)
    with contextlib.ExitStack() as stack:
        sources = stack.enter_context(contextlib.closing(sources_of(config)))
        more = []
        for path in paths:
            setting = _setting_of(path)
            volume = stack.enter_context(open_volume(setting, f"layer {path}"))
            first = sources.inputs[0].info
            more.append(further_layer(oriented(volume, first.as_given), setting, first))
        viewer = stack.enter_context(Viewer(sources, port, shown, more))
        names = [layer.name for layer in viewer.source_layers + viewer.output_layers]
        rows, port = [("Layers", ", ".join(names))], urlsplit(viewer.url).port
        for layer in filter(lambda layer: layer.channel_names, viewer.output_layers):
            numbered = (f"{index} {name}" for index, name in enumerate(layer.channel_names))
            rows.append(("Channels", f"{layer.name}: {', '.join(numbered)}"))
        rows += [("Note", note) for note in notes]
        if not viewer.output_layers:
            absent = f"No run in {config.run_folder} has written {config.output[0].path}"
            rows.append(("Note", f"{absent}. The outputs will appear when one begins."))
        tunnel = f"ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}"
        try:
            say_rows([*rows, ("Tunnel", f"from another machine: {tunnel}"), ("Open", viewer.url)])
            say("Ctrl-C stops the viewer.")
            while True:
                time.sleep(_REFRESH_SECONDS)
                # A run that starts may be replacing the files just now.
                with contextlib.suppress(RefusedError, OSError, ValueError):
                    viewer.refresh()
        except Interrupted as interruption:
            return 128 + interruption.number


def _of_one_input(jobs: Jobs) -> tuple[Config, dict[str, Config], list[str]]:
    """Return the first job's first step, the jobs that start from its input, and any notes."""
    chosen = jobs.selected
    first = chosen[0].first_step or chosen[0].config
    same = [job for job in chosen if (job.first_step or job.config).input[0] == first.input[0]]
    same.sort(key=lambda job: bool(job.readers))  # a chain's result first, since that is visible
    shown = {job.name: job.config for job in same[:_MOST_JOBS]}
    note = f"This is {len(shown):,} of {len(chosen):,} jobs. Choose others with --only NAME=VALUE."
    return first, shown, [note] * (len(shown) < len(chosen))


def _setting_of(path: str) -> VolumeConfig:
    try:
        return VolumeConfig(path=path, time=0)  # as of the job, the first is shown
    except ValidationError as error:
        raise RefusedError(f"--layer {path!r}: {error.errors()[0]['msg']}.") from error

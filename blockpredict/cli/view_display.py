"""`view`: prints the viewer's address, and refreshes it until Ctrl-C."""

import contextlib
import socket
import time
from urllib.parse import urlsplit

from blockpredict.cli.terminal import say, say_rows
from blockpredict.config import Config
from blockpredict.engine.sources import Sources
from blockpredict.errors import RefusedError
from blockpredict.scheduler.interrupts import Interrupted
from blockpredict.tools.viewer import Viewer

_REFRESH_SECONDS = 5


def show_view(config: Config, port: int | None) -> int:
    """Serve the viewer until a signal arrives, and return the exit code."""
    with contextlib.closing(Sources(config)) as sources, Viewer(config, sources, port) as viewer:
        names = [layer.name for layer in viewer.source_layers + viewer.output_layers]
        rows, port = [("Layers", ", ".join(names))], urlsplit(viewer.url).port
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

"""Serves a folder of meshes on the viewer's own port, so that one tunnel and no login is needed."""

import re
import secrets

from neuroglancer import server
from tornado.web import HTTPError, RequestHandler

from blockpredict.storage.folder import Folder

_NAMES = r"(info|segment_properties/info|[0-9a-f]+\.shard)"


def serve_meshes(location: str) -> str:
    """Return neuroglancer's URL for the meshes in a folder or a bucket. Each call gives another."""
    running, prefix = server.global_server, f"/meshes/{secrets.token_hex(16)}"
    running.app.add_handlers(".*", [(f"{prefix}/{_NAMES}", _Files, {"folder": Folder(location)})])
    return f"precomputed://{running.server_url}{prefix}"


class _Files(RequestHandler):
    def initialize(self, folder: Folder) -> None:
        self._folder = folder

    async def get(self, name: str) -> None:
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.request.headers.get("Range", ""))
        span = slice(int(asked[1]), int(asked[2]) + 1) if asked else None
        found = await self._folder.store.read(name, byte_range=span)
        if found.state != "value":
            raise HTTPError(404)
        if asked:
            self.set_status(206)
            self.set_header("Content-Range", f"bytes {asked[1]}-{asked[2]}/*")
        self.set_header("Content-Type", "application/octet-stream")
        # The page may have been opened as localhost.
        self.set_header("Access-Control-Allow-Origin", "*")
        self.set_header("Access-Control-Expose-Headers", "Content-Range")
        await self.finish(found.value)

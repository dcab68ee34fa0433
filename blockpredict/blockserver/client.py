"""A worker's end of the block server."""

import socket
from collections.abc import Callable

import daisy.v2 as daisy

from blockpredict.runfolder.folder import Address

_DIAL_SECONDS = 5.0


def dial_error(address: Address) -> OSError | None:
    """Try to connect. daisy takes a refusal for the end, and waits minutes on a firewall."""
    try:
        socket.create_connection((address.host, address.port), _DIAL_SECONDS).close()
    except OSError as error:
        return error
    return None


def take_blocks(address: Address, may_take: Callable[[], bool], do: Callable[[int], bool]) -> None:
    """Take blocks until the round ends. A block is marked done only if `do` returns True.

    A daisy client may hold only one block, and be used from only one thread.
    """
    context = daisy.Context(
        hostname=address.host, port=address.port, task_id=address.secret, worker_id=-1, logdir=""
    )
    try:
        client = daisy.Client(context)
        while may_take():
            with client.acquire_block() as block:
                if block is None:
                    return
                if not do(int(block.write_roi.offset[0])):
                    block.status = daisy.BlockStatus.FAILED
    except (RuntimeError, OSError):
        return  # the server has gone; the next round serves what was not marked

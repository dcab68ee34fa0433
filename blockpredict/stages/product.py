"""What a stage makes: arrays, a file for each block, or one file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from blockpredict.errors import describe
from blockpredict.geometry.blocks import Flags
from blockpredict.runfolder.block_record import BlockRecord, Entries


class Obstacle(NamedTuple):
    """Something in a product's place that this run did not write, and `--overwrite` replaces."""

    path: str
    what: str  # continues a sentence that starts with the path
    is_output: bool = False  # whether it is plain that blockpredict wrote it


class Product(ABC):
    """Where a stage's blocks are stored. Only the holder of the job's locks changes it."""

    is_scratch: ClassVar[bool] = False  # True: it may be deleted once the stages that need it end
    has_checksums: ClassVar[bool] = False

    @property
    @abstractmethod
    def path(self) -> str:
        """Its place, for messages."""

    @abstractmethod
    def missing(self, record: BlockRecord, thorough: bool) -> Flags | bool:
        """Return the blocks that are not there, or True for all. Only done ones are asked about.

        Unless `thorough`, it takes no more than a moment.
        """

    def obstacle(self) -> Obstacle | None:
        """Return what is in its way. Raises `OutputError` for what nothing may replace."""
        return None

    def has_written(self, path: str) -> bool:
        """Whether what is at the path of an obstacle is this product."""
        return False

    def remove_obstacle(self) -> None:  # noqa: B027 (optional)
        """Delete what `obstacle` has found."""

    def prepare(self) -> None:  # noqa: B027 (optional)
        """Before blocks are written: create what they need, and withdraw what would look whole."""

    def seal(self, record: BlockRecord) -> None:  # noqa: B027 (optional)
        """Add to a completion record what lets `missing` notice an edit, if it would not."""

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        """Yield the number and the checksum of each part of a stored block."""
        return iter(())

    def damage(self, index: int, entries: Entries) -> str | None:
        """Say how a stored block differs from what a worker wrote. None: it does not."""
        if not (checksums := entries.checksums(index)):
            return "it has no recorded checksum"
        try:
            if all(checksum in checksums.get(part, ()) for part, checksum in self.read_back(index)):
                return None
        except (ValueError, OSError) as error:
            return f"it can't be read: {describe(error)}"
        return "a chunk was deleted or altered since it was written"

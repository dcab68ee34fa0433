"""Stages whose blocks are small files in the run folder."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import state_folder
from blockpredict.stages.product import Product
from blockpredict.stages.stage import BlockProcessor, Written
from blockpredict.storage.files import replace_file, stopping_if_unwritable


class SmallFiles(Product):
    """A small file for each block."""

    is_scratch = True

    def __init__(self, plan: Plan, name: str, suffix: str) -> None:
        self._folder, self._suffix = state_folder(plan) / name, suffix

    @property
    def path(self) -> str:
        return str(self._folder)

    def file(self, index: int) -> Path:
        return self._folder / f"{index}{self._suffix}"

    def missing(self, record: BlockRecord, thorough: bool) -> Flags:
        present = [int(file.stem) for file in self._folder.glob(f"[0-9]*{self._suffix}")]
        return np.isin(np.arange(record.count), present, invert=True)

    def prepare(self) -> None:
        self._folder.mkdir(exist_ok=True)

    def write(self, index: int, content: bytes) -> Written:
        with stopping_if_unwritable():
            replace_file(self.file(index), content, durable=True)
        return Written()


class FileWriter(BlockProcessor):
    """Stores what `make` returns, given a block's index and its `before_pass`."""

    def __init__(
        self, files: SmallFiles, make: Callable[[int, Callable[[int], None]], bytes]
    ) -> None:
        self._files, self._make = files, make

    def compute(self, block: int, before_pass: Callable[[int], None]) -> bytes:
        return self._make(block, before_pass)

    def write(self, index: int, result: bytes) -> Written:
        return self._files.write(index, result)

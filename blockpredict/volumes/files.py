"""The files beneath a volume, and which of its voxels each one can affect."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from funlib.geometry import Roi

from blockpredict.storage.listing import FileKey, Listing
from blockpredict.volumes.stored import ArrayFiles
from blockpredict.volumes.volume import StoredVolume, Volume

Place = tuple[int | None, Roi]  # a time point of the volume, or None for all, and a box


@dataclass(frozen=True)
class _Root:
    """A file or folder of a stored volume, and how that volume's boxes map to the derived one."""

    path: str
    volume: StoredVolume
    files: ArrayFiles
    needed: Roi
    affected: Callable[[Roi], Roi]


class VolumeFiles:
    """The files on which a box of a volume depends, at some time points.

    `roots` are the files and folders that hold voxels. `metadata_files` say how to read those; not
    all of them need exist. A listing covers both.
    """

    def __init__(self, roots: Sequence[_Root], times: Iterable[int | None]) -> None:
        self._roots, self._times = roots, list(times)
        self.roots = [root.path for root in roots]
        self.metadata_files = list(dict.fromkeys(f for root in roots for f in root.files.metadata))

    @classmethod
    def of(
        cls, volume: Volume, times: Iterable[int | None] | None, roi: Roi
    ) -> "VolumeFiles | None":
        """Return None if the files can't be listed. Without `times`, it is the volume's own."""
        roots: list[_Root] = []
        for stored, needed, affected in _stored_volumes(volume, roi):
            if (files := stored.list_files()) is None:
                return None
            roots += (_Root(path, stored, files, needed, affected) for path in files.roots)
        return cls(roots, times or [None])

    def listing(self, counted: Callable[[int], None] = lambda _: None) -> Listing:
        """List the files, and perhaps others of the volume. See `Listing.of` for `counted`."""
        paths = {}
        for number, root in enumerate(self._roots):
            volumes = [root.volume if t is None else root.volume.at_time(t) for t in self._times]
            needing = () if root.needed.empty else volumes
            boxes = [box for volume in needing for box in volume.stored_boxes(root.needed)]
            if (found := root.files.paths_under(boxes)) is not None:
                paths[number] = found
        return Listing.of([*self.roots, *self.metadata_files], paths, counted)

    def holds_voxels(self, key: FileKey) -> bool:
        """Whether a file of the listing is more than metadata."""
        return key[0] < len(self._roots)

    def places(self, file_keys: Iterable[FileKey]) -> list[Place] | None:
        """Return where these files of a listing can affect the volume, or None for anywhere."""
        places = []
        for number, path in file_keys:
            root = self._roots[number] if number < len(self._roots) else None
            if root is None or not path or (boxes := root.files.boxes_in(path)) is None:
                return None
            for box in boxes:
                places += [(time, root.affected(roi)) for time, roi in root.volume.places_of(box)]
        return [(time, roi) for time, roi in places if not roi.empty]


def _stored_volumes(
    volume: Volume, roi: Roi, to_top: Callable[[Roi], Roi] = lambda roi: roi
) -> Iterator[tuple[StoredVolume, Roi, Callable[[Roi], Roi]]]:
    """Yield each stored volume beneath one, its box under `roi`, and the map of its boxes back."""
    roi = roi.intersect(volume.roi)

    def affected(box: Roi) -> Roi:
        inside = box.intersect(volume.roi)
        return inside if inside.empty else to_top(inside)

    if isinstance(volume, StoredVolume):
        yield volume, roi, affected
    for source in volume.sources():
        needed = roi if roi.empty else source.needed(roi)
        yield from _stored_volumes(source.volume, needed, _chained(source.affected, affected))


def _chained(first: Callable[[Roi], Roi], then: Callable[[Roi], Roi]) -> Callable[[Roi], Roi]:
    return lambda roi: then(first(roi))

"""Serves a job's layers to neuroglancer, on loopback."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import neuroglancer
import numpy as np
from funlib.geometry import Roi
from neuroglancer import chunks, downsample
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.errors import RefusedError, describe
from blockpredict.geometry.units import KNOWN_UNITS, convert
from blockpredict.jobs.stored import Stored
from blockpredict.plans import Plan
from blockpredict.storage.folder import Folder
from blockpredict.tasks.task import record_of
from blockpredict.tools.layers import ViewerLayer, finished_meshes, output_layers, source_layers
from blockpredict.tools.mesh_server import serve_meshes
from blockpredict.volumes.sources import Sources

_SHOWN_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "float32")
_MOST_READ_PER_SHOWN = 64  # voxels, when zoomed out
_PANEL_PIXELS = 400
_MESHES_AT_FIRST = 10
_MASK_SHADER = """void main() {
  emitRGBA(vec4(0.15, 0.2, 0.33, toRaw(getDataValue()) == 0u ? 0.7 : 0.0));
}"""


@dataclass
class _ShownJob:
    """What the viewer has of one job's outputs."""

    name: str
    config: Config
    version: object = None  # when it changes, the layers are made anew
    done: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    layers: list[ViewerLayer] = field(default_factory=list)
    volumes: list["_LazyVolume"] = field(default_factory=list)


class Viewer:
    """A neuroglancer server for an input and its jobs. It needs neither the model nor torch.

    Call `refresh` regularly to follow a run.
    """

    def __init__(
        self,
        sources: Sources,
        port: int | None = None,
        jobs: Mapping[str, Config] | None = None,
        more_layers: Sequence[ViewerLayer] = (),
    ) -> None:
        """`jobs` are those whose outputs to show, by name, if not just that of `sources`."""
        config = sources.config
        self._first = sources.inputs[0].info.as_given
        self._jobs = [_ShownJob(name, each) for name, each in (jobs or {"": config}).items()]
        known = self._first.units in KNOWN_UNITS
        self._unit = "nm" if known else ""
        self._per_unit = convert(1, self._first.units, "nm") if known else 1
        self.source_layers = [*source_layers(config, sources), *more_layers]
        neuroglancer.set_server_bind_address("127.0.0.1", port or 0)
        try:
            self.neuroglancer = neuroglancer.Viewer()
        except OSError as error:
            raise RefusedError(
                f"Can't listen on port {port}: {error.strerror}. Give another --port."
            ) from error
        self.url: str = self.neuroglancer.get_viewer_url()
        with self.neuroglancer.txn() as state:
            state.dimensions = self._space(self._first.voxel_size)
            state.layout = "xy" if self._first.shape[0] == 1 else "4panel"
            state.show_axis_lines = False
            state.cross_section_background_color = "black"
            # Further inputs and outputs would hide the first, so they wait for a click.
            for index, layer in enumerate(self.source_layers):
                self._add(state, layer, visible=index == 0 or layer.kind in ("mask", "classes"))
            self._look_at(state, self.source_layers[0])
        self.refresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        neuroglancer.stop()

    @property
    def output_layers(self) -> list[ViewerLayer]:
        return [layer for job in self._jobs for layer in job.layers]

    def refresh(self) -> None:
        """Show newly stored blocks, and the outputs of each run that has begun."""
        for job in self._jobs:
            stored = Stored.read(job.config)
            plan = stored.own_plan(job.config)
            if plan is None or stored.lost_arrays(record := record_of(plan)):
                continue
            done = record.done("s0")
            version = plan.run_id, finished_meshes(record) and plan.generation + 1
            if version != job.version:
                layers = output_layers(record)
                self._replace_outputs(job, [self._in_our_space(job, plan, each) for each in layers])
            elif not np.array_equal(done, job.done):
                for volume in job.volumes:
                    volume.invalidate()
            job.version, job.done = version, done

    def _in_our_space(self, job: _ShownJob, plan: Plan, layer: ViewerLayer) -> ViewerLayer:
        size, offset = (
            tuple(convert(value, plan.units, self._first.units) for value in values)
            for values in (layer.voxel_size, layer.offset)
        )
        name = f"{job.name} {layer.name}".strip()
        return replace(layer, name=name, voxel_size=size, offset=offset)  # type: ignore[arg-type]

    def _replace_outputs(self, job: _ShownJob, layers: list[ViewerLayer]) -> None:
        is_first = not any(other.layers for other in self._jobs if other is not job)
        # The browser may change the state at the same moment; this one then wins.
        with self.neuroglancer.txn(overwrite=True) as state:
            for old in job.layers:
                if old.name in state.layers:
                    del state.layers[old.name]
            job.volumes = [
                self._add(state, layer, visible=is_first and layer is layers[0]) for layer in layers
            ]
            if not self.output_layers:
                self._look_at(state, layers[0])
        job.layers = layers

    def _add(self, state: Any, layer: ViewerLayer, visible: bool) -> "_LazyVolume":
        space = self._space(layer.voxel_size, with_channels=layer.channels > 1)
        volume = _LazyVolume(layer, space)
        # A volume's own offset is in whole voxels, and a transform's need not be.
        matrix = np.eye(space.rank, space.rank + 1)
        matrix[:3, -1] = np.divide(layer.offset, layer.voxel_size)[::-1]
        source = neuroglancer.LayerDataSource(
            url=volume,
            transform=neuroglancer.CoordinateSpaceTransform(output_dimensions=space, matrix=matrix),
            # Without meshes, each of which would read the whole volume.
            subsources={"default": True, "bounds": True},
            enable_default_subsources=False,
        )
        if layer.kind == "classes":
            state.layers[layer.name] = neuroglancer.SegmentationLayer(source=source)
            if layer.meshes:
                self._add_meshes(state.layers[layer.name], layer, layer.meshes)
        else:
            opacity = 0.7 if layer.kind == "values" else 1
            shown = neuroglancer.ImageLayer(source=source, shader=_shader(layer), opacity=opacity)
            state.layers[layer.name] = shown
        state.layers[layer.name].visible = visible
        return volume

    def _add_meshes(self, shown: Any, layer: ViewerLayer, location: str) -> None:
        """Lay a layer's meshes on its labels, and select the largest objects."""
        folder = Folder(location)
        info, listed = (folder.read_json(n) or {} for n in ("info", "segment_properties/info"))
        # They count in the shortest side of a voxel, and their transform leads from that to nm.
        stored = np.reshape(info["transform"], (3, 4))
        nanometre = min(layer.voxel_size) / stored[0, 0]
        space, matrix = self._space([nanometre] * 3), np.eye(3, 4)
        matrix[:, 3] = np.divide(layer.offset[::-1], nanometre) - stored[:, 3]
        transform = neuroglancer.CoordinateSpaceTransform(
            input_dimensions=space, output_dimensions=space, matrix=matrix
        )
        shown.source.append(
            neuroglancer.LayerDataSource(serve_meshes(location), transform=transform)
        )
        shown.segments = map(int, listed["inline"]["ids"][:_MESHES_AT_FIRST])
        shown.not_selected_alpha = 0.2

    def _space(self, voxel_size: Sequence[float], with_channels: bool = False) -> Any:
        return neuroglancer.CoordinateSpace(
            names=["x", "y", "z"] + ["c^"] * with_channels,
            units=[self._unit] * 3 + [""] * with_channels,
            scales=[size * self._per_unit for size in voxel_size[::-1]] + [1] * with_channels,
        )

    def _look_at(self, state: Any, layer: ViewerLayer) -> None:
        centre = layer.offset + (np.floor_divide(layer.shape, 2) + 0.5) * layer.voxel_size
        state.position = (centre / self._first.voxel_size)[::-1]
        widest = np.multiply(layer.shape, layer.voxel_size)[1:].max() / min(self._first.voxel_size)
        state.cross_section_scale = min(1, widest / _PANEL_PIXELS)
        if layer.meshes:
            state.projection_scale, state.show_slices = 1.2 * widest, False


class _LazyVolume(neuroglancer.LocalVolume):  # type: ignore[misc]
    """A layer as a neuroglancer volume, read on demand from the coarsest level that fits.

    Its axes are x, y, z, and then channels if there are several.
    """

    def __init__(self, layer: ViewerLayer, space: Any) -> None:
        self._layer = layer
        whole_numbers = {
            "mask": "uint8",
            "classes": f"uint{64 if layer.dtype.endswith('64') else 32}",
        }.get(layer.kind)
        dtype = whole_numbers or (layer.dtype if layer.dtype in _SHOWN_DTYPES else "float32")
        shape = (*layer.shape[::-1], layer.channels)[: space.rank]
        super().__init__(
            np.broadcast_to(np.zeros((), dtype), shape),
            space,
            volume_type="segmentation" if layer.kind == "classes" else "image",
            max_downsampling=_MOST_READ_PER_SHOWN * max(map(math.prod, layer.levels)),
            max_downsampling_scales=math.inf,
        )

    def get_encoded_subvolume(
        self, data_format: str, start: NDArray[Any], end: NDArray[Any], scale_key: str
    ) -> tuple[bytes, str]:
        """Answer the browser's request for a chunk. A ValueError fails this request alone."""
        asked = np.array(scale_key.split(","), int)[2::-1]
        try:
            values = self._read(start[2::-1], end[2::-1], asked).T
        except Exception as error:
            raise ValueError(describe(error)) from error
        values = values[..., start[3] : end[3]] if self.rank == 4 else values[..., 0]
        return chunks.encode_npz(values), "application/octet-stream"

    def _read(self, start: NDArray[Any], end: NDArray[Any], asked: NDArray[Any]) -> NDArray[Any]:
        layer = self._layer
        factors = max((f for f in layer.levels if not (asked % f).any()), key=math.prod)
        rest = asked // factors
        if np.minimum(rest, layer.shape).prod() > 8 * _MOST_READ_PER_SHOWN:
            raise ValueError(f"no stored level is near {asked} times coarser")
        stop = np.minimum(end * rest, -np.floor_divide(layer.shape, np.negative(factors)))
        values = layer.levels[factors](Roi(start * rest, stop - start * rest))
        values = (np.abs(values) > 0 if layer.kind == "mask" else values).astype(self.data_type)
        if (rest == 1).all():
            return values
        if layer.kind in ("mask", "classes"):
            return np.asarray(downsample.downsample_with_striding(values, (1, *rest)))
        return np.asarray(downsample.downsample_with_averaging(values, (1, *rest)))


def _shader(layer: ViewerLayer) -> str:
    """Write a layer's shader. It draws up to three channels as red, green and blue.

    The layer's controls can choose other channels.
    """
    if layer.kind == "mask":
        return _MASK_SHADER
    names = ["red", "green", "blue"][: layer.channels] if layer.channels > 1 else ["value"]
    for index, own in enumerate(layer.channel_names[: len(names)]):  # shown beside each control
        names[index] = "_".join([names[index], *re.findall("[A-Za-z0-9]+", own)])
    window = f"range=[{layer.window[0]:.9g}, {layer.window[1]:.9g}]"
    channels = [f"channel=[{index}], " * (layer.channels > 1) for index in range(len(names))]
    controls = [
        f"#uicontrol invlerp {n}({c}{window})" for n, c in zip(names, channels, strict=True)
    ]
    parts = [f"{name}()" for name in names]
    colour = parts[0] if layer.channels == 1 else ", ".join([*parts, "0.0"][:3])
    alpha = "1.0"
    if layer.kind == "values":
        # Low values are clear, and so are blocks that are not done, whatever 0 stands for.
        indices = map(str, range(len(names))) if layer.channels > 1 else [""]
        stored = " || ".join(f"float(toRaw(getDataValue({i}))) != 0.0" for i in indices)
        brightest = functools.reduce("max({}, {})".format, parts)
        alpha = f"({stored}) ? {brightest} : 0.0"
        colour = "1.0, 0.2, 0.7" if layer.channels == 1 else colour
    body = f"  float alpha = {alpha};\n  emitRGBA(vec4(vec3({colour}), alpha));"
    return "\n".join([*controls, "void main() {", body, "}"])

"""The tables of tasks, formats, model loaders, segmentation methods and launchers.

A row names its code as `module:name`. That is imported when it is first needed, so a command pays
only for what its job uses, and nothing else imports one row's code.
"""

import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# By the config's section that asks for it.
TASKS = {
    "model": "blockpredict.tasks.predict.task:Predict",
    "segment": "blockpredict.tasks.segment.task:Segment",
}

# By `segment.method`. Each is a subclass of `tasks.segment.method.Method`.
METHODS = {
    "components": "blockpredict.tasks.segment.methods.components:Components",
    "agglomerate": "blockpredict.tasks.segment.methods.agglomerate.method:Agglomerate",
    "seeded": "blockpredict.tasks.segment.methods.seeded:Seeded",
    "flows": "blockpredict.tasks.segment.methods.flows:Flows",
    "custom": "blockpredict.tasks.segment.methods.custom.method:Custom",
    "peaks": "blockpredict.tasks.segment.methods.peaks:Peaks",
    "labels": "blockpredict.tasks.segment.methods.labels:Labels",
}

# By the key of `output` that asks for them. Each is a subclass of `stages.extra.Extra`.
EXTRA_STAGES = {
    "table": "blockpredict.tasks.segment.table:Table",
    "graph": "blockpredict.tasks.segment.methods.agglomerate.graph:Graph",
    "fragments": "blockpredict.tasks.segment.methods.agglomerate.fragment_volume:FragmentVolume",
    "meshes": "blockpredict.tasks.segment.meshes.stages:Meshes",
}

# Kinds of `model.file`, each a `models.loaders.model_file.Loader`. They are asked in this order.
LOADERS = {
    "safetensors": "blockpredict.models.loaders.pytorch:SAFETENSORS",
    "exported": "blockpredict.models.loaders.pytorch:EXPORTED",
    "torchscript": "blockpredict.models.loaders.pytorch:TORCHSCRIPT",
    "cellpose": "blockpredict.models.loaders.cellpose:LOADER",
    "checkpoint": "blockpredict.models.loaders.pytorch:CHECKPOINT",
    "onnx": "blockpredict.models.loaders.onnx:LOADER",
    "bioimageio": "blockpredict.models.loaders.bioimageio:LOADER",
    "nnunet": "blockpredict.models.loaders.nnunet:LOADER",
}

# By `workers.launcher`. Each is a subclass of `launchers.base.Launcher`.
LAUNCHERS = {
    "local": "blockpredict.launchers.local:LocalLauncher",
    "slurm": "blockpredict.launchers.slurm:SlurmLauncher",
    "lsf": "blockpredict.launchers.lsf:LsfLauncher",
}


@dataclass(frozen=True)
class Format:
    """How a format of volumes is recognised, read and written.

    With `suffixes`, `reader` takes a file and the path inside it. With none, it takes an
    `InputFolder`, and returns None if that holds another format. Either returns a `StoredArray`.
    """

    title: str
    reader: str | None = None
    suffixes: tuple[str, ...] = ()
    section_reader: str | None = None  # opens one file of a folder of sections
    store: str | None = None  # an `outputs.store.Store`, if workers write it directly
    exporter: str | None = None  # a `stages.exporter.Exporter`, which writes it from zarr blocks
    scheme: str | None = None  # that an output's path begins with
    output_suffixes: tuple[str, ...] | None = None  # that it ends with; by default `suffixes`
    blocks_suffix: str = ".blockpredict"  # turns the path of an export into that of its blocks
    # With a `store` too, an output is exported only if it has such blocks, or this file in it.
    mark_of_export: str | None = None
    has_flat_levels: bool = False  # True: each level has all sections

    @property
    def is_output(self) -> bool:
        return bool(self.store or self.exporter or self.output_suffixes)


# Formats of folders are tried in this order.
FORMATS = {
    "zarr": Format(
        "zarr",
        "blockpredict.formats.zarr:open_folder",
        store="blockpredict.outputs.zarr_store:ZarrStore",
        blocks_suffix="",
    ),
    "n5": Format("N5", "blockpredict.formats.n5:open_folder"),
    "precomputed": Format(
        "precomputed",
        "blockpredict.formats.precomputed.reading:open_folder",
        store="blockpredict.formats.precomputed.store:PrecomputedStore",
        exporter="blockpredict.formats.precomputed.export:PrecomputedExporter",
        scheme="precomputed://",
        blocks_suffix=".precomputed.blockpredict",
        mark_of_export=".blockpredict.json",
    ),
    "hdf5": Format("HDF5", "blockpredict.formats.hdf5:open_file", (".h5", ".hdf", ".hdf5")),
    "tiff": Format(
        "TIFF",
        "blockpredict.formats.tiff.reading:open_file",
        (".tif", ".tiff", ".btf", ".tf8", ".ptif", ".svs", ".ndpi", ".scn", ".qptiff"),
        section_reader="blockpredict.formats.tiff.reading:open_section",
        exporter="blockpredict.formats.tiff.export:TiffExporter",
        output_suffixes=(".tif", ".tiff"),
        has_flat_levels=True,
    ),
    "png": Format(
        "PNG",
        "blockpredict.formats.png:open_file",
        (".png",),
        section_reader="blockpredict.formats.png:open_section",
    ),
    "npy": Format(".npy", "blockpredict.formats.npy:open_file", (".npy",)),
    "mrc": Format(
        "MRC",
        "blockpredict.formats.mrc.reading:open_file",
        (".mrc", ".mrcs", ".rec", ".st", ".map"),
        exporter="blockpredict.formats.mrc.export:MrcExporter",
        output_suffixes=(".mrc",),
    ),
    "nifti": Format(
        "NIfTI",
        "blockpredict.formats.nifti.reading:open_file",
        (".nii", ".nii.gz"),
        exporter="blockpredict.formats.nifti.export:NiftiExporter",
    ),
    "imaris": Format("Imaris", "blockpredict.formats.imaris:open_file", (".ims",)),
    "zeiss": Format("CZI", "blockpredict.formats.zeiss:open_file", (".czi",)),
    "nikon": Format("ND2", "blockpredict.formats.nikon:open_file", (".nd2",)),
    "leica": Format("LIF", "blockpredict.formats.leica:open_file", (".lif",)),
    # An output that is its own `table`. Nothing else is exported.
    "table": Format("table", output_suffixes=(".csv", ".parquet")),
}

# Conventions of metadata, by their names in messages. Each parses a `StoredArray` of any format.
# If several agree, the first one's numbers are used. Corners come before centres, which round.
CONVENTIONS = {
    "`resolution`, `voxel_size` or `offset`": "blockpredict.formats.metadata.funke:parse",
    "OME-Zarr `multiscales`": "blockpredict.formats.metadata.ome_zarr:parse",
    "`transform`": "blockpredict.formats.metadata.cellmap:parse",
    "`pixelResolution` or `downsamplingFactors`": "blockpredict.formats.metadata.n5_viewer:parse",
    "`element_size_um`": "blockpredict.formats.metadata.hdf5:element_size",
    "BigDataViewer's XML": "blockpredict.formats.metadata.hdf5:bigdataviewer",
    "precomputed `info`": "blockpredict.formats.metadata.precomputed:parse",
    "OME-XML": "blockpredict.formats.metadata.tiff:ome_xml",
    "ImageJ calibration": "blockpredict.formats.metadata.tiff:imagej",
    "the TIFF's pixel size": "blockpredict.formats.metadata.tiff:tags",
    "the file's header": "blockpredict.formats.metadata.header:placement",
    "axis labels": "blockpredict.formats.metadata.header:axis_labels",
}


def file_format(file: Path) -> str | None:
    """Return the row of `FORMATS` that a file's name asks for."""
    name = file.name.lower()
    return next((key for key, row in FORMATS.items() if name.endswith(row.suffixes)), None)


def output_format(path: str) -> str:
    """Return the row of `FORMATS` that an output's path asks for, by its text alone."""
    writable = {key: row for key, row in FORMATS.items() if row.is_output}
    for key, row in writable.items():
        if row.scheme and path.startswith(row.scheme):
            return key
    for key, row in writable.items():
        if path.rstrip("/").lower().endswith(row.output_suffixes or row.suffixes):
            return key
    return "zarr"


def blocks_path(path: str, format: str) -> str:
    """Return where workers write the blocks of an output."""
    row = FORMATS[format]
    blocks = path + row.blocks_suffix
    marks = (blocks, f"{path}/{row.mark_of_export}") if row.mark_of_export else ()
    return path if row.store and not any(map(os.path.lexists, marks)) else blocks


def load(name: str) -> Any:
    """Import what a row names."""
    return pkgutil.resolve_name(name)

"""Compares labels with nnunetv2's on small cases: `python -m benchmarks.nnunet.agreement`.

Each case has a copy of one trained folder, with other plans. Each side predicts all in one process.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import tifffile
import zarr
from nibabel.orientations import axcodes2ornt, ornt_transform
from scipy.spatial.transform import Rotation

import blockpredict
from benchmarks.environments import WORK_FOLDER, peer_python, set_up
from benchmarks.nnunet import dataset
from benchmarks.nnunet.__main__ import PEER, trained

_EXTENT = (42, 36, 32)  # in the units of the training data's spacing
_FINER, _THICK = (1.2, 0.87, 0.8), (3.4, 0.9, 0.9)


@dataclass(frozen=True)
class Case:
    """An input, and what differs in the plans."""

    spacing: tuple[float, ...] = _FINER
    reader: str = "SimpleITKIO"
    unit: str = "mm"  # of the header
    read_as: float = 1  # what the reader multiplies the header's spacing by
    scale: float = 1  # of the spacing, in the header and in the plans
    codes: str | None = "RAS"  # the stored orientation; None for a header with no affine
    degrees: tuple[float, ...] = (0, 0, 0)  # by which the scan is oblique
    border: bool = False  # of zeros, around a round specimen with a cavity
    scheme: str = "ZScoreNormalization"
    masked: bool = False


CASES = {
    "same spacing": Case(dataset.SPACING),
    "finer": Case(),
    "coarser": Case((1.9, 1.3, 1.3)),
    "thick sections": Case(_THICK),
    "border": Case(dataset.SPACING, border=True),
    "border, resampled": Case(border=True),
    "border, masked": Case(border=True, masked=True),
    "border, masked, thick sections": Case(_THICK, border=True, masked=True),
    "border, 0 to 1": Case(border=True, scheme="RescaleTo01Normalization"),
    "border, CT": Case(border=True, scheme="CTNormalization"),
    "TIFF with a spacing file": Case(reader="Tiff3DIO"),
    "2D, pixels not square": Case((0.81, 0.8), scale=10),
}
for _reader, _micron, _metre in (("SimpleITKIO", 1e-3, 1e3), ("NibabelIO", 1, 1)):
    _turning = f"{_reader}WithReorient"
    CASES |= {
        f"{_reader}, microns": Case(reader=_reader, unit="micron", read_as=_micron),
        f"{_reader}, metres": Case(reader=_reader, unit="meter", read_as=_metre),
        f"{_turning}, LPS": Case(reader=_turning, codes="LPS"),
        f"{_turning}, PIR, border": Case(_THICK, _turning, codes="PIR", border=True, masked=True),
        f"{_turning}, oblique": Case(reader=_turning, codes="ASL", degrees=(40, 35, 45)),
        f"{_turning}, no affine": Case(reader=_turning, codes=None),
        f"{_turning}, microns": Case(reader=_turning, codes="LPI", unit="micron", read_as=_micron),
        f"{_turning}, metres": Case(reader=_turning, codes="LPI", unit="meter", read_as=_metre),
    }


def write_model(case: Case, source: Path, folder: Path) -> None:
    shutil.copytree(source, folder)
    plans = json.loads((folder / "plans.json").read_text())
    for each in plans["configurations"].values():
        each["spacing"] = [n * case.scale * case.read_as for n in each["spacing"]]
        each |= {"normalization_schemes": [case.scheme], "use_mask_for_norm": [case.masked]}
    usual = plans["original_median_spacing_after_transp"]
    plans["original_median_spacing_after_transp"] = [n * case.scale * case.read_as for n in usual]
    (folder / "plans.json").write_text(json.dumps(plans | {"image_reader_writer": case.reader}))
    labels = json.loads((folder / "dataset.json").read_text())
    ending = ".tif" if case.reader == "Tiff3DIO" else ".nii"
    (folder / "dataset.json").write_text(json.dumps(labels | {"file_ending": ending}))


def write_image(case: Case, folder: Path) -> Path:
    is_2d, spacing = len(case.spacing) == 2, (1.0, *case.spacing)[-3:]
    extent = (10, 120, 120) if is_2d else _EXTENT
    shape = [round(length / size) for length, size in zip(extent, spacing, strict=True)]
    voxels = dataset.cells(shape, spacing, seed=100)[0]
    if case.border:
        radius = np.linalg.norm(
            np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), axis=0
        )
        voxels = np.pad(voxels * ((radius > 0.25) & (radius < 1.3)), [(1, 2), (7, 0), (0, 5)])
    if case.reader == "Tiff3DIO":
        tifffile.imwrite(folder / "cells_0000.tif", voxels, photometric="minisblack")
        (folder / "cells.json").write_text(json.dumps({"spacing": spacing}))
        return folder / "cells_0000.tif"
    affine = np.diag([*np.multiply(spacing[::-1], case.scale), 1])
    image = nibabel.Nifti1Image(voxels[0].T if is_2d else voxels.T, affine)
    image = image.as_reoriented(
        ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(case.codes or "RAS"))
    )
    affine = image.affine
    affine[:3] = Rotation.from_euler("xyz", case.degrees, degrees=True).as_matrix() @ affine[:3]
    image.set_sform(affine if case.codes else None, code=2 if case.codes else 0)
    image.header.set_xyzt_units(case.unit)
    nibabel.Nifti1Image(image.dataobj, None, image.header).to_filename(folder / "cells_0000.nii")
    return folder / "cells_0000.nii"


def compare(names: list[str], models: dict[int, Path], python: Path, work: Path) -> None:
    """Print a row for each case. `models` has a results folder for 2 and for 3 axes."""
    jobs = []
    for number, name in enumerate(names):
        case, folder = CASES[name], work / str(number)
        write_model(case, models[len(case.spacing)], folder / "net")
        image = write_image(case, folder)
        jobs.append((folder / "net", image, image.with_stem("labels")))
    paths = [path for job in jobs for path in job]
    subprocess.run([python, PEER, "predict", *paths], check=True, stdout=subprocess.DEVNULL)
    print("| Case | Foreground voxels | Agreement |\n|---|---|---|")
    for name, (model, image, theirs) in zip(names, jobs, strict=True):
        output = image.with_name("out.zarr") / "labels"
        config = {"model": {"file": str(model)}, "input": str(image), "output": str(output)}
        blockpredict.run(config | {"workers": {"device": "cpu"}}, serial=True)
        labels = zarr.open_array(output, mode="r")[:]
        is_tiff = theirs.suffix == ".tif"
        wanted = tifffile.imread(theirs) if is_tiff else np.asarray(nibabel.load(theirs).dataobj).T
        same = (labels == wanted)[(labels > 0) | (wanted > 0)]
        print(f"| {name} | {same.size:,} | {same.mean():.3%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose names have one of these")
    words = parser.parse_args().words or [""]
    set_up()
    names = [name for name in CASES if any(word in name for word in words)]
    models = {2: trained("tiny-2d"), 3: trained("tiny")}
    with tempfile.TemporaryDirectory(dir=WORK_FOLDER) as work:
        compare(names, models, peer_python("nnunetv2"), Path(work))


if __name__ == "__main__":
    main()

"""The features that a drawn config combines. A new one is a function and a line in `FEATURES`."""

import copy

from hypothesis import strategies as st


def _add_step(project, name, task, **reads):
    """Add a step. `reads` names the earlier step that is its `input` or `mask`."""
    model = {"factory": "net.py:ExactNet", "args": {}, "weights": "weights.safetensors"}
    settings = {"model": model, "segment": {"method": "components", "threshold": 0.5}}
    project.steps[name] = {task: settings[task], "output": {"path": f"out/{name}-{{crop}}.zarr"}}
    project.reads[name] = reads


def _chain(*tasks):
    def add(project):
        for number, task in enumerate(tasks):
            reads = {"input": f"step{number - 1}"} if number else {}
            _add_step(project, f"step{number}", task, **reads)

    return add


def _side_by_side(*tasks):
    def add(project):
        for number, task in enumerate(tasks):
            _add_step(project, f"step{number}", task)

    return add


def _masked_by_a_step(project):
    _add_step(project, "step0", "segment")
    _add_step(project, "step1", "model", mask="step0")


def _agglomerate(project):
    project.last["segment"] |= {"method": "agglomerate", "boundaries": True}


def _seeded(project):
    project.last["segment"] |= {"method": "seeded", "seed_below": 0.5, "steps": 2}
    project.channels = 2


def _flows(channels, **keys):
    def add(project):
        own = {"method": "flows", "threshold": -6, "reach": 3, "steps": 20, "min_size": 12}
        project.last["segment"] |= own | keys
        project.top["input"]["normalize"] = {"from": [0, 255], "to": [-7, 7]}
        project.channels = channels

    return add


def _segment(**settings):
    return lambda project: project.last.update(segment=copy.deepcopy(settings))


_CUSTOM = {"method": "custom", "factory": "net.py:segmenter", "args": {"threshold": 0.5}}


def _measuring_table(project):
    """It measures the raw data, whose edits are drawn."""
    raw = {"path": project.top["input"]["path"], "channels": [0]}
    output = project.last["output"]
    output["table"] = {"path": output["table"], "intensity": {"raw": raw}, "within": {"value": raw}}


def _measuring_a_step(project):
    output, first = project.last["output"], project.steps["step0"]["output"]
    output["table"] = {"path": output["table"], "intensity": {"step0": first["path"]}}


def _for_each(project):
    project.top["for_each"] = {"crop": "found"}
    project.crops.append("b")


def _time(project):
    project.top["input"]["time"] = "all"
    project.times = 2


def _fixed_statistics(project):
    for model in (step["model"] for step in project.steps.values() if "model" in step):
        model |= {"statistics": "fixed", "input_shape": [4, 6, 6]}
        model["args"]["has_norm"] = True


def _x_first(project):
    for model in (step["model"] for step in project.steps.values() if "model" in step):
        model["axes"] = ["x", "y", "z"]


def _input(**keys):
    return lambda project: project.top["input"].update(keys)


def _top(**keys):
    return lambda project: project.top.update(keys)


def _output(**keys):
    return lambda project: project.last["output"].update(keys)


def _first_output(**keys):
    return lambda project: project.steps["step0"]["output"].update(keys)


def _meshes(project):
    output = project.last["output"]
    output["meshes"] = "://" in output["path"] or "out/{crop}-meshes"


def _levels(project):
    output = project.last["output"]
    output |= {"levels": 2, "layout": "ome"} if ".zarr" in output["path"] else {"levels": 2}


# A config has at most one feature of each row. They are applied in this order.
FEATURES = [
    {
        "predict": _chain("model"),
        "segment": _chain("segment"),
        "predict, segment": _chain("model", "segment"),
        "predict, predict": _chain("model", "model"),
        "predict, predict, segment": _chain("model", "model", "segment"),
        "side by side": _side_by_side("segment", "model"),
        "predict beside segment": _side_by_side("model", "segment"),
        "masked by a step": _masked_by_a_step,
    },
    {
        "agglomerate": _agglomerate,
        "seeded": _seeded,
        "stitched flows": _flows(3, flow_error=2, stitch=0.1),
        "3D flows": _flows(4),
        "custom": _segment(**_CUSTOM, tile=[4, 8, 8], context=2),
        "stitched custom": _segment(**_CUSTOM, tile=[8, 8], context=2, stitch=0.2),
        "peaks": _segment(method="peaks", threshold=0.5),
        "labels": _segment(method="labels"),
    },
    {"table": _output(table="out/{crop}.csv"), "Parquet": _output(table="out/{crop}.parquet")},
    {"graph": _output(graph="out/{crop}-merges.csv")},
    {"fragments": _output(fragments="out/{crop}-fragments.zarr")},
    {"little memory": lambda project: project.last["segment"].update(memory="100kB")},
    {"fill": lambda project: project.last["segment"].update(fill=2)},
    {"for_each": _for_each},
    {"mask": _top(mask="in/masks/tissue.zarr")},
    {"roi": _top(roi={"offset": [2, 2, 4], "shape": [4, 12, 18], "units": "voxels"})},
    {"time": _time},
    {"replaced section": _input(replace_sections={3: 1})},
    {"zscore": _input(normalize="zscore")},
    {"fixed statistics": _fixed_statistics},
    {"x first": _x_first},
    {"from TIFF": _input(path="in/{crop}.tif"), "from HDF5": _input(path="in/{crop}.h5/raw")},
    {"measuring table": _measuring_table, "measuring a step": _measuring_a_step},
    {
        "through TIFF": _first_output(path="out/first-{crop}.tif"),
        "through precomputed": _first_output(path="precomputed://out/first-{crop}", shard=True),
    },
    {
        "to a table": _output(path="out/{crop}.csv"),
        "to TIFF": _output(path="out/{crop}.tif"),
        "to NIfTI": _output(path="out/{crop}.nii.gz"),
        "to MRC": _output(path="out/{crop}.mrc"),
        "to precomputed": _output(path="precomputed://out/{crop}"),
    },
    {"meshes": _meshes},
    {"levels": _levels},
    {"shards": _output(shard=True, chunks=[4, 4, 4])},
]

_ENDS_IN_OBJECTS = {name for name in FEATURES[0] if name.endswith("segment")}
# A feature is drawn only after one of those that it needs, and after none that it excludes.
NEEDS = {
    "agglomerate": _ENDS_IN_OBJECTS,
    "seeded": _ENDS_IN_OBJECTS,
    "stitched flows": {"segment"},
    "3D flows": {"segment"},
    **dict.fromkeys(["custom", "stitched custom", "peaks", "to a table"], _ENDS_IN_OBJECTS),
    "labels": {"segment"},
    **dict.fromkeys(["fill", "table", "Parquet", "little memory", "meshes"], _ENDS_IN_OBJECTS),
    "graph": {"agglomerate"},
    "fragments": {"agglomerate"},
    **dict.fromkeys(["measuring table", "measuring a step"], frozenset({"table", "Parquet"})),
    "through TIFF": {"predict, segment", "predict, predict", "masked by a step"},
    "through precomputed": {"predict, segment", "predict, predict", "masked by a step"},
}
EXCLUDES = {
    "time": {"masked by a step"},  # a mask has one time point
    "zscore": {"agglomerate", "seeded", "stitched flows", "3D flows", "labels"},  # a fixed scale
    "fixed statistics": {"segment"},
    "x first": {"segment"},
    "to precomputed": {"time"},
    "through precomputed": {"time", "measuring a step"},
    "meshes": {"time"},
    "fill": {"labels"},
    "measuring a step": {"segment"},
    "through TIFF": {"measuring a step"},
    "to a table": {"Parquet"},
    "levels": {"to a table", "to NIfTI", "to MRC"},
}


@st.composite
def combinations(draw):
    """Names of features that make a valid config together."""
    names = [draw(st.sampled_from(list(FEATURES[0])))]
    for row in FEATURES[1:]:
        fitting = [
            name
            for name in row
            if NEEDS.get(name, {*names}) & {*names} and not EXCLUDES.get(name, set()) & {*names}
        ]
        if name := draw(st.sampled_from([None, None, *fitting])):
            names.append(name)
    return names


def apply_features(names, project):
    for row in FEATURES:
        for name in row.keys() & names:
            row[name](project)

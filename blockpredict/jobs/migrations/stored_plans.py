"""The JSON of a plan of version 1 or 2, in today's form. A field with a default needs no code."""

from blockpredict import tables
from blockpredict.jobs.migrations.attributes import output_path
from blockpredict.plans import Plan
from blockpredict.runfolder.stored_plan import PlanFields

FIRST_WITH_TASKS = 3
_OF_PREDICTION = ("select", "activation", "regions", "denormalize")


def as_version_3(plan: PlanFields) -> PlanFields:
    """Convert the fields in place."""
    config = plan["config"]
    # Version 1 could not tell a default timeout from a given one, and stored 30m for both.
    if plan["version"] == 1 and config["blocks"]["timeout"] == "30m":
        config["blocks"]["timeout"] = None
    plan["first_version"], plan["version"] = plan["version"], 3
    plan.pop("point", None)
    plan["only_counts_time"] = True  # as its outputs' metadata already says
    for source in filter(None, [*plan["inputs"], plan["mask"]]):
        source["sample"] = ()
        source.pop("roi_sample", None)
    for point in plan.get("time_points", ()):
        del point["samples"]
    for output, setting in zip(plan["outputs"], config["output"], strict=True):
        _convert_output(output, setting)
    return _as_segmentation(plan) if config.get("segment") else _as_prediction(plan)


def stage_names(plan: Plan) -> list[str]:
    """Return the stages of a converted plan in the order by which old files numbered them."""
    segment, outputs = plan.config.segment, list(enumerate(plan.outputs))
    names = []
    if segment:
        names += ["seeds", "join", "grow"] if segment.method == "seeded" else ["pieces"]
        names += ["merge"]
    names += [f"s{level}" for level in range(len(plan.levels))]
    names += [f"tiff{index}" for index, output in outputs if output.format == "tiff"]
    for index, output in outputs:
        if output.format == "precomputed":
            names += [f"precomputed{index}-s{level}" for level in range(output.levels)]
            names += [f"precomputed{index}-info"]
    return names + ["table"] * bool(plan.config.output[0].table)


def is_old(plan: Plan) -> bool:
    """Whether a run began in version 1 or 2, upgraded or not."""
    return plan.first_version < FIRST_WITH_TASKS


def _convert_output(output: PlanFields, setting: PlanFields) -> None:
    """The path was that of the blocks, and its suffix stood for the format."""
    blocks, setting["path"] = output["path"], output_path(setting["path"])
    name = "zarr" if setting["path"] == blocks else tables.output_format(setting["path"])
    path = setting["path"].removeprefix("precomputed://")
    output |= {"path": path, "format": name, "blocks_path": blocks}
    output["values"] = "classes" if output.pop("argmax") else "real"
    if setting["range"] == [0, 1]:  # stored also where none was given
        setting["range"] = None


def _as_prediction(plan: PlanFields) -> PlanFields:
    plan.pop("edges", None)
    if offsets := plan["config"]["model"].get("neighborhood"):
        in_3d = [[0, *offset][-3:] for offset in offsets]
        plan["model"]["neighborhoods"] = [in_3d] * len(plan["outputs"])
    return plan | {"task": "model"}


def _as_segmentation(plan: PlanFields) -> PlanFields:
    """It was stored as a prediction by a model of no members."""
    del plan["model"]
    plan.pop("regridding", None)
    for output in plan["outputs"]:
        output["values"] = "objects"
        for name in _OF_PREDICTION:
            output.pop(name, None)
    return plan | {"task": "segment", "firm_edges": not plan["edges"]}

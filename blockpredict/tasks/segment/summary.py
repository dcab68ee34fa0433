"""What `plan` says of a segmentation's method."""

import json

import numpy as np

from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.task import TaskSummary

_UNSHOWN = ("method", "reuse", "workdir", "context")


def summarize_method(plan: SegmentPlan) -> TaskSummary:
    own, contexts = plan.settings, [each.context for each in method_of(plan).passes()]
    settings = own.model_dump(include={*["threshold"] * own.has_threshold, *own.changed_keys()})
    if any(plan.fill):
        settings["fill"] = max(plan.fill)
    context = np.max([(0, 0, 0), *contexts], 0)[-plan.ndim :].tolist()
    keys = (f"{k} {json.dumps(v)}" for k, v in settings.items() if k not in _UNSHOWN)
    text = ", ".join([plan.settings.method, *keys, f"context {context}"])
    return TaskSummary(
        {"segment": settings, "context": context, "context_after": context},
        rows=[
            ("Segment", text),
            ("Inexact", f"{why}.\nTiles are fixed on one grid: blocks change nothing."),
        ]
        if (why := "; ".join(plan.why_inexact))
        else [("Segment", f"{text}\nexact: equal to one pass over the whole region")],
    )

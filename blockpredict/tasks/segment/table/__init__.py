"""`output.table`: a segmentation's table of objects."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, PlainSerializer

from blockpredict.config import AtlasConfig, MeasuredConfig
from blockpredict.config.fields import as_mapping
from blockpredict.plans import Plan
from blockpredict.stages.extra import Extra
from blockpredict.stages.stage import Stage
from blockpredict.tasks.segment.table.setting import TableConfig
from blockpredict.tasks.segment.table.stages import table_stages


class Table(Extra):
    """For `segment`: a table with a row for each object. A path, or a mapping."""

    Setting = Annotated[
        TableConfig, BeforeValidator(as_mapping), PlainSerializer(TableConfig.as_plain_data)
    ]
    task, purpose = "segment", "lists objects"
    volume_keys: ClassVar = {"intensity": MeasuredConfig, "within": AtlasConfig}

    def stages(self, setting: Any, earlier: Mapping[str, Stage[Plan]]) -> list[Stage[Plan]]:
        return table_stages(TableConfig.model_validate(as_mapping(setting)), earlier["s0"])

"""The config: its keys, its YAML, and the quantities, URLs and code that it names."""

from blockpredict.config.fields import (
    Activation,
    Channels,
    Line,
    Memory,
    Padding,
    Precision,
    Range,
    Section,
    Shape,
)
from blockpredict.config.schema import (
    DEFAULT_TIMEOUT_SECONDS,
    AtlasConfig,
    BlocksConfig,
    Config,
    InputConfig,
    MaskConfig,
    MeasuredConfig,
    ModelConfig,
    NormalizeConfig,
    OutputConfig,
    RoiConfig,
    VolumeConfig,
    WorkersConfig,
    key_of,
)
from blockpredict.config.segment_section import SegmentConfig
from blockpredict.storage.locations import is_url

__all__ = [
    "DEFAULT_TIMEOUT_SECONDS",
    "Activation",
    "AtlasConfig",
    "BlocksConfig",
    "Channels",
    "Config",
    "InputConfig",
    "Line",
    "MaskConfig",
    "MeasuredConfig",
    "Memory",
    "ModelConfig",
    "NormalizeConfig",
    "OutputConfig",
    "Padding",
    "Precision",
    "Range",
    "RoiConfig",
    "Section",
    "SegmentConfig",
    "Shape",
    "VolumeConfig",
    "WorkersConfig",
    "is_url",
    "key_of",
]

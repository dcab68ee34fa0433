"""Small records that are stored as JSON."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from blockpredict.storage.files import replace_file

AnyRecord = TypeVar("AnyRecord", bound=BaseModel)


class Record(BaseModel):
    """The base of all that is stored as JSON: immutable, and with no unknown fields."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
    )


def read_record(path: Path, kind: type[AnyRecord]) -> AnyRecord | None:
    """Return None if the file is missing, being replaced by another host, or torn."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_record(
    path: Path, record: BaseModel, private: bool = False, durable: bool = False
) -> None:
    replace_file(path, record.model_dump_json().encode(), private, durable)

"""The JSON Schema of a config file as users type it, for editors.

pydantic's own describes the validated form, which has no short forms, steps or placeholders. Rules
that span several keys are left to `plan`.
"""

from collections.abc import Callable, Iterator, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator, WithJsonSchema
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from blockpredict import tables
from blockpredict.config import Config, RoiConfig, Section, SegmentConfig, WorkersConfig, fields
from blockpredict.config.descriptions import descriptions, keys_of
from blockpredict.config.templates import KEYS_OF_MANY_JOBS

Schema = dict[str, Any]

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_LIMITS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "min_length": "minItems",
    "max_length": "maxItems",
}
# Without their descriptions, yaml-language-server shows stray bars when the mouse is over a key.
_NOT_SET = {"description": "Not set.", "type": "null"}
_PLACEHOLDER = {
    "description": "It is filled in from for_each.",
    "type": "string",
    "pattern": r"\{[^{}]+\}",
    "patternErrorMessage": 'Text fits here only if it has a "{name}" of for_each.',
}
# What each of these validators takes besides the full form.
_SHORT_FORMS: dict[Any, Callable[[Schema], Schema]] = {
    fields.as_list: lambda full: full["items"],
    fields.as_mapping: lambda _: {"type": "string"},
    fields.as_letters: lambda _: {"type": "string", "pattern": "^[tczyx]+$"},
    fields.empty_if_none: lambda _: _NOT_SET,
}
_FOR_EACH = [
    {"type": "object", "additionalProperties": {"anyOf": [{"const": "found"}, {"type": "array"}]}},
    {"type": "array", "items": {"type": "object"}},
]
# Without `steps`, no key can come from elsewhere.
_COMPLETE = {
    "required": ["input", "output"],
    "anyOf": [{"required": [task]} for task in tables.TASKS],
    "properties": {"segment": {"required": ["method"]}},
}


def json_schema() -> Schema:
    """Return the schema, in draft 7, which all editors know."""
    builder = _Builder()
    step = builder.schema_of(Config)
    many: dict[str, Schema] = {
        "for_each": {"anyOf": _FOR_EACH},
        "steps": {"type": "object", "minProperties": 1, "additionalProperties": step},
    }
    many = {key: {"description": KEYS_OF_MANY_JOBS[key], **many[key]} for key in many}
    job = builder.definitions[Config.__name__]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **job,
        "properties": job["properties"] | many,
        "if": {"required": ["steps"]},
        "else": _COMPLETE,
        "definitions": builder.definitions,
    }


class _Builder:
    """Turns types into schemas, and collects one definition for each section."""

    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {"placeholder": _PLACEHOLDER}
        self._is_filled = True  # whether `for_each` puts values in here

    def schema_of(self, kind: Any, metadata: Sequence[Any] = ()) -> Schema:
        if get_origin(kind) is Annotated:
            inner, *own = get_args(kind)
            return self.schema_of(inner, [*own, *metadata])
        full, notes = self._bare(kind), list(_flattened(metadata))
        for note in notes:
            full |= {key: getattr(note, n) for n, key in _LIMITS.items() if hasattr(note, n)}
            if isinstance(note, WithJsonSchema):
                full |= note.json_schema or {}
        for note in (note for note in notes if isinstance(note, BeforeValidator)):
            if note.json_schema_input_type is not PydanticUndefined:
                full = self.schema_of(note.json_schema_input_type)
            elif note.func in _SHORT_FORMS:
                full = _any_of(full, _SHORT_FORMS[note.func](full))
        return full

    def _value(self, schema: Schema) -> Schema:
        """Allow a placeholder too."""
        return _any_of(schema, _reference("placeholder")) if self._is_filled else schema

    def _bare(self, kind: Any) -> Schema:
        origin, parts = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            return _any_of(*map(self.schema_of, parts))
        if origin is Literal:
            return {"enum": list(parts)}
        if origin is tuple:
            length = {} if ... in parts else {"minItems": len(parts), "maxItems": len(parts)}
            return {"type": "array", "items": self._value(self.schema_of(parts[0])), **length}
        if origin is dict:
            names = self.schema_of(parts[0])
            return {
                "type": "object",
                "propertyNames": {"pattern": r"^\d+$"} if "minimum" in names else names,
                "additionalProperties": self._value(self.schema_of(parts[1])),
            }
        if kind in (Any, NoneType):
            return {} if kind is Any else dict(_NOT_SET)
        if kind in _TYPES:
            return {"type": _TYPES[kind]}
        if kind.__name__ not in self.definitions:
            own = self._by_method() if kind is SegmentConfig else self._section(kind)
            self.definitions[kind.__name__] = own
        return _reference(kind.__name__)

    def _section(self, section: type[Section]) -> Schema:
        texts, properties = descriptions(section), {}
        choices = {"launcher": [*tables.LAUNCHERS, "none"], "method": list(tables.METHODS)}
        for name, field in keys_of(section).items():
            key, self._is_filled = field.alias or name, section is not WorkersConfig
            own = self.schema_of(field.annotation, field.metadata)
            own = {"enum": choices[key]} if key in choices else own
            own = _any_of(own, _NOT_SET) if field.default is None else own
            self._is_filled = section is not WorkersConfig and key != "workers"
            properties[key] = {"description": texts[key], **self._value(own)}
            if isinstance(field.default, str | int | float):
                properties[key]["default"] = field.default
        if not getattr(section, "has_threshold", True):
            del properties["threshold"]
        # A step takes the keys that it lacks from the top, except within a `roi`.
        required = {"required": list(properties)} if section is RoiConfig else {}
        return {
            "type": "object",
            "properties": properties,
            "additionalProperties": False,
        } | required

    def _by_method(self) -> Schema:
        """Take the keys of the method that is named, and else those of any."""
        each = {n: self.schema_of(tables.load(row).Settings) for n, row in tables.METHODS.items()}

        def naming(*names: str) -> Schema:
            return {"required": ["method"], "properties": {"method": {"enum": list(names)}}}

        cases = [{"if": naming(name), "then": own} for name, own in each.items()]
        unnamed = {"if": naming(*each), "else": _any_of(*each.values())}
        return {"type": "object", "allOf": [*cases, unnamed]}


def _flattened(metadata: Sequence[Any]) -> Iterator[Any]:
    for note in metadata:
        yield from note.metadata if isinstance(note, FieldInfo) else [note]


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any_of(*schemas: Schema) -> Schema:
    flat = [one for each in schemas for one in each.get("anyOf", [each])]
    return {"anyOf": [one for index, one in enumerate(flat) if one not in flat[:index]]}

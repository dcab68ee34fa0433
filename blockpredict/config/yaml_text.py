"""Parsing YAML 1.2 or JSON into plain data, with size limits and the line of each key."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from blockpredict.errors import ConfigError

Keys = tuple[str | int, ...]

_MAX_VALUES = 10_000
_MAX_DEPTH = 32


class _TooLargeError(Exception):
    """The text has too many values, or is nested too deeply."""


class _TabScanner(Scanner):
    """A scanner that accepts tabs between tokens, and stops early on oversized text.

    YAML allows a tab wherever it does not indent; ruamel's own scanner does not.
    """

    def scan_to_next_token(self) -> None:
        if self.flow_level > _MAX_DEPTH or self.tokens_taken > 6 * _MAX_VALUES:
            raise _TooLargeError
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            width = 1
            while self.reader.peek(width) in " \t":
                width += 1
            if self.allow_simple_key and self.reader.peek(width) not in "#\r\n\0":
                return
            self.reader.forward(width)
            super().scan_to_next_token()


def parse_yaml(text: bytes | str, name: str) -> tuple[Any, Node | None]:
    """Parse text. Return the data, and the root node that `line_of` needs."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _TabScanner
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            if root is None:
                return None, None
            # Aliases are still shared here, so one that multiplies has cost nothing yet.
            for count, node in enumerate(_walk(root, 0)):
                if count > _MAX_VALUES:
                    raise _TooLargeError
                _normalize_node(node, name)
            return yaml.constructor.construct_document(root), root
    except (_TooLargeError, RecursionError):
        raise ConfigError(
            f"{name} has over {_MAX_VALUES:,} values or {_MAX_DEPTH} levels, once its aliases "
            "are expanded. Keep large data in a file that the model's factory reads."
        ) from None
    except MarkedYAMLError as error:
        raise ConfigError(f"{name}, {_syntax_message(error)}") from None
    except ReaderError as error:
        raise ConfigError(
            f"{name} is not UTF-8 text ({error.reason}, at position {error.position}). "
            "Save it as UTF-8."
        ) from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise ConfigError(f"{name} holds a value that YAML can't read: {error}.") from None


def _syntax_message(error: MarkedYAMLError) -> str:
    line = error.problem_mark.line + 1
    if "'\\t'" in error.problem:
        return f"line {line}: YAML allows no tab here. Indent with spaces."
    context = error.context or ""
    if error.context_mark and error.context_mark.line + 1 != line:
        context += f" that starts on line {error.context_mark.line + 1}"
    advice = " Put a Windows path in single quotes." if "escape" in error.problem else ""
    rows = error.problem_mark.buffer.rstrip("\0").split("\n")
    if odd := [n for n, row in enumerate(rows[:line], 1) if "\u00a0" in row.partition("#")[0]]:
        advice += f" Line {odd[-1]} has a no-break space: type it again."
    elif any(row.lstrip().startswith(("//", "```")) for row in rows[:line]):
        advice += " Remove the lines that start with // or ```; a comment starts with #."
    elif name := re.search(r"[:,\[-] *[^\s\"':,]*(\{\w+\})", "".join(rows[line - 1 : line])):
        advice += f' Put text that has {name[1]} in quotes, as in "{name[1]}.tif".'
    return f"line {line}: {', '.join(filter(None, [context, error.problem]))}.{advice}"


def _walk(node: Node, depth: int) -> Iterator[Node]:
    if depth > _MAX_DEPTH:
        raise _TooLargeError
    yield node
    if not isinstance(node, ScalarNode):
        for child in node.value:
            for part in child if isinstance(child, tuple) else [child]:
                yield from _walk(part, depth + 1)


def _normalize_node(node: Node, name: str) -> None:
    """Fix the text and tag of a scalar, or refuse a mapping's repeated or non-scalar keys."""
    if isinstance(node, ScalarNode):
        # JSON escapes a rare character as a surrogate pair.
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        if node.tag == "tag:yaml.org,2002:timestamp":  # a folder named after a day is text
            node.tag = "tag:yaml.org,2002:str"
    elif isinstance(node, MappingNode):  # ruamel misses a repeated key beside a `<<`
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise ConfigError(f"{name}, line {line}: a key must be a name.")
            if key.value in lines:
                raise ConfigError(
                    f"{name}, line {line}: the key `{key.value}` is repeated; it is on line "
                    f"{lines[key.value]} too. Keep one."
                )
            lines[key.value] = line


def line_of(node: Node | None, keys: Keys) -> int:
    """Return the line number of the deepest of `keys` that is in the text."""
    line = 0
    for key in keys:
        if isinstance(node, SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
        elif isinstance(node, MappingNode):
            name, node = next(((k, v) for k, v in node.value if k.value == str(key)), (None, None))
            line = name.start_mark.line if name else line
    return line + 1

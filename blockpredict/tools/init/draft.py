"""A config that is being written, with its comments, and its text as YAML."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from blockpredict.config.yaml_text import parse_yaml

MARK = "DECIDE"
_WIDTH = 90


@dataclass
class Draft:
    """One job's sections. Comments and examples are by dotted key, or by a section's name."""

    sections: dict[str, Any]
    comments: dict[str, str] = field(default_factory=dict)
    examples: dict[str, Any] = field(default_factory=dict)  # lines that are commented out

    def has(self, key: str) -> bool:
        section, name = key.split(".")
        return name in self.sections[section]

    def guess(self, key: str, value: Any, question: str) -> None:
        """Set a key that the user has not, and mark it for them."""
        if not self.has(key):
            section, name = key.split(".")
            self.sections[section][name] = value
            self.comments[key] = f"{MARK}: {question}"

    def suggest(self, key: str, value: Any, comment: str | None = None) -> None:
        """Show a key that is not set, as a comment."""
        if not self.has(key):
            self.examples[key] = value
            self.comments |= {key: comment} if comment else {}

    def lines(self) -> Iterator[str]:
        for section, keys in self.sections.items():
            yield from comment_lines(self.comments.get(section, ""))
            if not (isinstance(keys, dict) and keys):
                yield f"{section}: {as_yaml(keys)}"
                continue
            yield f"{section}:"
            rows = [(name, "", value) for name, value in keys.items()]
            for key, value in self.examples.items():
                if key.startswith(f"{section}.") and not self.has(key):
                    rows.append((key.partition(".")[2], "# ", value))
            for name, prefix, value in rows:
                above = comment_lines(self.comments.get(f"{section}.{name}", ""))
                yield from indented([*above, f"{prefix}{name}: {as_yaml(value)}"])


def indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def comment_lines(text: str) -> list[str]:
    """Wrap a comment between its values. It may quote a file, so it loses line breaks."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    glued = re.sub(r"\{.*?\}|\[.*?\]", lambda value: value[0].replace(" ", "\0"), printable)
    lines = textwrap.wrap(glued, _WIDTH, break_on_hyphens=False)
    return ["# " + line.replace("\0", " ") for line in lines]


def as_yaml(value: Any) -> str:
    """Return a value on one line. Text is in quotes unless it is sure to be read back as it is."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_yaml(k)}: {as_yaml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_yaml, value))}]"
    is_word = isinstance(value, str) and re.fullmatch(r"[\w/][\w./-]*(:\w[\w.]*)?", value)
    if is_word and parse_yaml(value, "")[0] == value:
        return str(value)
    return json.dumps(value, ensure_ascii=not str(value).isprintable())

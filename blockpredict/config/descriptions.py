"""The descriptions of keys: the docstrings under the attributes of their sections.

pydantic could read them too, but it would parse the source at the start of every command.
"""

import ast
import functools
import inspect
import itertools
import textwrap

from pydantic.fields import FieldInfo

from blockpredict.config import Section, SegmentConfig


def keys_of(section: type[Section]) -> dict[str, FieldInfo]:
    """Return the keys that a section takes. Those of one method leave out the other methods'."""
    return section.model_fields if issubclass(section, SegmentConfig) else section.all_fields()


def descriptions(section: type[Section]) -> dict[str, str]:
    """Return the description of each key, as users spell it. It is empty if there is none."""
    bases = (base for base in reversed(section.__mro__) if issubclass(base, Section))
    texts = {name: text for base in bases for name, text in attribute_docstrings(base).items()}
    return {
        field.alias or name: " ".join((texts.get(name) or field.description or "").split())
        for name, field in keys_of(section).items()
    }


@functools.cache
def attribute_docstrings(kind: type) -> dict[str, str]:
    """Return those in the class's own body."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    found = {}
    for pair in itertools.pairwise(ast.iter_child_nodes(node)):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found

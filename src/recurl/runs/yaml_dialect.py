"""YAML with numbers as people mean them: to PyYAML `3e-4` is text, `010` is 8 and `1:30` is 90."""

import re
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"\d+(?:_\d+)*"


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, rule) for tag, rule in rules if tag in (f"{_TAG}bool", f"{_TAG}null")]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level > 50:  # the scanner would take seconds to get to Python's own limit
            raise RecursionError
        super().fetch_flow_collection_start(token_class)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.tag == f"{_TAG}merge" or not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key in line {key.start_mark.line + 1} is not a name")
            if key.value in seen:
                raise ValueError(f"the key {key.value!r} is given twice")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(rf"[-+]?(?:(?:{_DIGITS}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|\.inf)$"),
    list("-+.0123456789"),
)
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))
# How Python's own dumps write a tuple of sizes.
_Loader.add_constructor(f"{_TAG}python/tuple", _Loader.yaml_constructors[f"{_TAG}seq"])


def parse(text: str) -> Any:
    """Plain data only; a `ValueError` for anything else."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if error.problem_mark and "character '\\t'" in str(error.problem):
            raise ValueError(f"line {error.problem_mark.line + 1} has a tab; use spaces") from None
        place = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{place}") from None
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:
        # Such as a tag on an unfit value.
        raise ValueError(str(error).partition("\n")[0]) from None

"""YAML 1.2, refused as soon as its nesting or its aliases pass a limit."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, ScalarNode

from harness.identity.strict_json import MAX_DEPTH

MAX_REPEATED_VALUES = 250_000
_CHARACTERS_A_VALUE = 64


def load_yaml(content: bytes) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Composer = _BoundedComposer
    # JSON has no dates, so one stays the text that it was written as.
    constructors = reader.constructor.yaml_constructors
    reader.constructor.yaml_constructors = constructors | {
        "tag:yaml.org,2002:timestamp": constructors["tag:yaml.org,2002:str"]
    }
    return reader.load(content)


class _BoundedComposer(Composer):
    """The scanner slows down with each open bracket, and each alias is later written out whole."""

    _level = 0
    _repeated = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        self._require_within_limits(self._level, event)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, AliasEvent):
            self._count_repeated(node, self._level, event)
        return node

    def _count_repeated(self, node: Any, level: int, alias: AliasEvent) -> None:
        is_scalar = isinstance(node, ScalarNode)
        self._repeated += 1 + (len(node.value) // _CHARACTERS_A_VALUE if is_scalar else 0)
        self._require_within_limits(level, alias)
        for item in () if is_scalar else node.value:
            for child in item if isinstance(node, MappingNode) else (item,):
                self._count_repeated(child, level + 1, alias)

    def _require_within_limits(self, level: int, event: Any) -> None:
        if level > MAX_DEPTH:
            problem = f"it is nested more than {MAX_DEPTH} levels deep"
        elif self._repeated > MAX_REPEATED_VALUES:
            problem = f"its aliases repeat more than {MAX_REPEATED_VALUES:,} values"
        else:
            return
        raise ComposerError(None, None, problem, event.start_mark)

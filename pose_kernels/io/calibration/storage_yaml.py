"""YAML, including FileStorage's dialect. It has its own module since PyYAML is slow to import."""

import re
from typing import Any

import yaml

from ..files import wrap_parse_errors
from .storage import make_node

_MAX_NODE_COUNT = 100_000  # PyYAML parses them in a few seconds; a camera has about 60


def load_yaml(text: str) -> Any:
    # OpenCV's first line, "%YAML:1.0", is not valid YAML.
    text = re.sub(r"(?m)^[ \t]*+%YAML.*", "", text, count=1)
    with wrap_parse_errors("YAML", yaml.YAMLError):
        return yaml.load(text, _StorageLoader)


class _StorageLoader(yaml.BaseLoader):
    """Ignores tags and leaves scalars as text, so that a camera named 01 keeps its name."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.node_count = 0
        self.counts_by_node: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count the nodes with every alias expanded, since nested aliases grow exponentially."""
        is_alias, start = self.check_event(yaml.AliasEvent), self.node_count
        node = super().compose_node(parent, index)
        self.node_count += self.counts_by_node.get(node, _MAX_NODE_COUNT) if is_alias else 1
        self.counts_by_node[node] = self.node_count - start
        if self.node_count > _MAX_NODE_COUNT:
            raise ValueError(f"too large: its YAML has over {_MAX_NODE_COUNT:,} values")
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = make_node(self.construct_pairs(node, deep))
        return mapping.pop("<<", {}) | mapping if isinstance(mapping, dict) else mapping

    def construct_scalar(self, node: Any) -> Any:
        return re.sub(r"(?i)^([+-]?)\.(nan|inf)$", r"\1\2", node.value)

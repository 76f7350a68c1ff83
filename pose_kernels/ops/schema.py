"""Torch op schemas from the NamedTuples that hold the ops' arguments."""

from collections.abc import Sequence
from typing import Any, get_type_hints

from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    float: "float",
    str: "str",
    str | None: "str?",
    Sequence[bool]: "bool[]",
    Sequence[int]: "SymInt[]",
    Sequence[int] | None: "SymInt[]?",
}


class Schema[Inputs: tuple]:
    """The flat arguments of a NamedTuple, whose last field may be a NamedTuple itself."""

    def __init__(self, inputs_type: type[Inputs]) -> None:
        self.inputs_type: Any = inputs_type
        fields = list(get_type_hints(inputs_type).items())
        self._nested = None if fields[-1][1] in _SCHEMA_TYPES else Schema(fields.pop()[1])
        self._field_count = len(fields)
        self.arguments: list[str] = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields]
        if self._nested:
            self.arguments += self._nested.arguments

    def flatten(self, inputs: Inputs) -> tuple[Any, ...]:
        return (*inputs[:-1], *inputs[-1]) if self._nested else tuple(inputs)

    def unflatten(self, arguments: Sequence[Any]) -> Inputs:
        if self._nested is None:
            return self.inputs_type._make(arguments)
        nested = self._nested.unflatten(arguments[self._field_count :])
        return self.inputs_type(*arguments[: self._field_count], nested)

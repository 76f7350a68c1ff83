"""The sweep's cases: seeded samples that cover every value of every axis."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from bench.ops.graph_conv_cases import GraphConvCase, SharedGraphConvCase
from bench.ops.graph_network_cases import ModulatedGcnCase, SemGcnCase, StGcnCase
from bench.ops.op_case import OpCase
from bench.ops.render_heatmaps_cases import RenderHeatmapsCase
from bench.ops.soft_argmax_cases import SoftArgmax2dCase, SoftArgmaxCase
from bench.ops.unproject_cases import LearnedCamerasCase, QueryPointsCase, UnprojectCase

# A range is replaced by a random element, so that a new seed gives new sizes.
_VIEWS = (1, 2, 3, 4, 5, range(6, 9), range(9, 12), 12)
_CHANNELS = (1, range(2, 5), range(5, 15), 15, 17, range(18, 33), range(33, 133), 133)
_WIDTHS = (2, 3, range(4, 32), 64, range(65, 128), 128, 256, 512)
_BATCHES = (1, range(2, 6), range(6, 16), 16, range(17, 64), range(64, 256), 256, 1024)
_SHAPES = (
    *[(side,) * 3 for side in (16, 32, 64, 128)],
    (range(16, 33),) * 3,
    (range(16, 65),) * 3,
    (range(40, 97), range(40, 97), range(16, 25)),
    (80, 80, 20),
)
_HEATMAPS = (
    *((16, 16), (64, 48), (64, 64), (96, 72), (128, 240), (256, 256)),
    (range(17, 64),) * 2,
    (range(65, 200),) * 2,
)
_BOOLEANS = (False, True)
_SETTINGS = {
    "precision": ("float32", "bfloat16", "float32", "float16", "float32", "bfloat16", "float64"),
    "backward": _BOOLEANS,
    "threads": (1, 2),
}
_MAX_SWAP_ATTEMPTS = 10_000


class SearchSpace(NamedTuple):
    make_case: Callable[..., OpCase]
    axes: Mapping[str, Sequence[Any]]
    # Takes a case. A cost of 1 means a few tenths of a second for the baselines.
    estimate_cost: Callable[[Any], float]


def _make_graph_conv(node_weight: bool, width_in: int, width_out: int, **fields: Any) -> OpCase:
    case_type = GraphConvCase if node_weight else SharedGraphConvCase
    return case_type(widths=(width_in, width_out), **fields)


def _make_graph_network(
    case_type: type[SemGcnCase], width_in: int, width_out: int, **fields: Any
) -> OpCase:
    return case_type(widths=(width_in, width_out), **fields)


def _estimate_graph_conv_cost(case: GraphConvCase) -> float:
    row_count = case.batch * case.views * case.nodes * (case.views + 3)
    return row_count * math.prod(width + 64 for width in case.widths) / 3e9


def _make_unproject_with_option(option: str, **fields: Any) -> OpCase:
    if option == "points":
        fields["shape"] = 1, *fields["shape"][1:]
    elif option != "cameras":
        fields["reduce"] = option
    case_types = {"cameras": LearnedCamerasCase, "points": QueryPointsCase}
    return case_types.get(option, UnprojectCase)(**fields)


def _estimate_unproject_cost(case: UnprojectCase) -> float:
    element_count = case.people * math.prod(case.shape) + math.prod(case.heatmap)
    return case.views * (case.joints + 3) * element_count / 4e7


_UNPROJECT_AXES: dict[str, Sequence[Any]] = {
    "people": (1, 2, 1, range(3, 11)),
    "views": _VIEWS,
    "joints": _CHANNELS,
    "heatmap": ((64, 64), (152, 200), (128, 240), (range(24, 129),) * 2),
    "shape": _SHAPES,
    "reduce": ("mean", "sum", "max", "softmax"),
    "maps_channels_last": _BOOLEANS,
    "channels_last": _BOOLEANS,
}
SEARCH_SPACES = {
    "graph_conv": SearchSpace(
        _make_graph_conv,
        {
            "batch": _BATCHES,
            "views": _VIEWS,
            "nodes": (17, 5, 1),
            "width_in": _WIDTHS,
            "width_out": _WIDTHS,
            "node_weight": (True, False, True, True),
            "channels_first": (False, True, False, False),
        },
        _estimate_graph_conv_cost,
    ),
    "graph_conv_options": SearchSpace(
        _make_graph_network,
        {
            "case_type": (SemGcnCase, ModulatedGcnCase, StGcnCase),
            "batch": _BATCHES,
            "views": (1, 1, 2, 1, 4, 1, 3, 8),
            "nodes": (17, 17, 5),
            "width_in": _WIDTHS,
            "width_out": _WIDTHS,
            "channels_first": (False, True, False, False),
        },
        _estimate_graph_conv_cost,
    ),
    "unproject": SearchSpace(
        UnprojectCase,
        _UNPROJECT_AXES,
        _estimate_unproject_cost,
    ),
    "unproject_options": SearchSpace(
        _make_unproject_with_option,
        _UNPROJECT_AXES
        | {
            "option": ("cameras", "points", "variance", "none"),
            "reduce": ("mean", "softmax", "sum"),
        },
        lambda case: 2 * _estimate_unproject_cost(case),
    ),
    "soft_argmax": SearchSpace(
        SoftArgmaxCase,
        {
            "people": (1, 2, 1, range(3, 9), 1, range(9, 65), range(65, 257), 1024),
            "joints": _CHANNELS,
            "shape": _SHAPES,
            "channels_last": _BOOLEANS,
        },
        lambda case: case.people * case.joints * math.prod(case.shape) / 3e7,
    ),
    "soft_argmax_2d": SearchSpace(
        SoftArgmax2dCase,
        {"batch": _BATCHES, "joints": _CHANNELS, "heatmap": _HEATMAPS, "channels_last": _BOOLEANS},
        lambda case: math.prod(case.input_shape) / 3e7,
    ),
    "render_heatmaps": SearchSpace(
        RenderHeatmapsCase,
        {
            "frames": (1, 2, range(3, 9), range(9, 65)),
            "views": _VIEWS,
            "people": (1, 2, 1, 4, range(3, 10), 20),
            "joints": _CHANNELS,
            "heatmap": _HEATMAPS,
            "sigma": (1.0, 2.0, 3.0, 8.0),
            "joint_sigmas": _BOOLEANS,
        },
        lambda case: case.people * math.prod(case.output_shape) / 3e7,
    ),
}


class SweepCase(NamedTuple):
    case: OpCase
    precision: str
    backward: bool
    threads: int


def sample_cases(op: str, count: int, seed: int) -> list[SweepCase]:
    """Sample a Latin hypercube, then swap values between rows until no cost exceeds 1."""
    space, rng = SEARCH_SPACES[op], random.Random(f"{op} {seed}")

    def resolve_ranges(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(resolve_ranges, value))
        return rng.choice(value) if isinstance(value, range) else value

    def sample_hypercube(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
        columns = [
            rng.sample([resolve_ranges(values[i % len(values)]) for i in range(count)], count)
            for values in axes.values()
        ]
        return [dict(zip(axes, row, strict=True)) for row in zip(*columns, strict=True)]

    def compute_excess_cost(*rows: dict[str, Any]) -> float:
        return sum(math.log(max(space.estimate_cost(space.make_case(**row)), 1)) for row in rows)

    rows = sample_hypercube(space.axes)
    for _ in range(_MAX_SWAP_ATTEMPTS):
        over_budget = [i for i, row in enumerate(rows) if compute_excess_cost(row)]
        if not over_budget:
            break
        i, j, axis = rng.choice(over_budget), rng.randrange(count), rng.choice(list(space.axes))
        swapped = rows[i] | {axis: rows[j][axis]}, rows[j] | {axis: rows[i][axis]}
        if compute_excess_cost(*swapped) <= compute_excess_cost(rows[i], rows[j]):
            rows[i], rows[j] = swapped
    pairs = zip(rows, sample_hypercube(_SETTINGS), strict=True)
    return [SweepCase(space.make_case(**row), **settings) for row, settings in pairs]

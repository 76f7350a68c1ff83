"""The op cases that `make bench` and `make gpu-check` time."""

from bench.ops.graph_conv_cases import GraphConvCase
from bench.ops.graph_network_cases import ModulatedGcnCase, SemGcnCase, StGcnCase
from bench.ops.op_case import OpCase
from bench.ops.render_heatmaps_cases import RenderHeatmapsCase
from bench.ops.soft_argmax_cases import SoftArgmax2dCase, SoftArgmaxCase
from bench.ops.unproject_cases import LearnedCamerasCase, QueryPointsCase, UnprojectCase

_GRAPH_NETWORKS = (
    SemGcnCase(256),
    ModulatedGcnCase(256),
    StGcnCase(8 * 300, widths=(64, 64)),  # 8 clips of 300 frames
)
_UNPROJECT_OPTIONS = (
    LearnedCamerasCase(1),
    UnprojectCase(1, reduce="variance"),
    UnprojectCase(1, reduce="none"),
    # 1,024 queries of 15 joints.
    QueryPointsCase(1, joints=64, heatmap=(128, 240), shape=(1, 1024, 15)),
)
CASES: dict[str, tuple[OpCase, ...]] = {
    "cpu": (
        GraphConvCase(256),
        GraphConvCase(1),
        *_GRAPH_NETWORKS,
        UnprojectCase(1),
        *_UNPROJECT_OPTIONS,
        SoftArgmaxCase(1),
        SoftArgmaxCase(4),
        SoftArgmax2dCase(32),
        SoftArgmax2dCase(32, heatmap=(96, 72), channels_last=True),
        RenderHeatmapsCase(4, (48, 48), 1.3),
        RenderHeatmapsCase(1, (152, 200), 3.0),
        RenderHeatmapsCase(32, (64, 64), 2.0, views=1, people=1, joint_sigmas=True),
    ),
    "cuda": (
        GraphConvCase(256),
        GraphConvCase(4096),
        *_GRAPH_NETWORKS,
        UnprojectCase(1),
        UnprojectCase(8),
        *_UNPROJECT_OPTIONS,
        SoftArgmaxCase(1),
        SoftArgmaxCase(8),
        SoftArgmax2dCase(64),
        SoftArgmax2dCase(256, heatmap=(96, 72), channels_last=True),
        RenderHeatmapsCase(4, (152, 200), 3.0),
        RenderHeatmapsCase(256, (64, 64), 2.0, views=1, people=1, joint_sigmas=True),
    ),
    "tiny": (
        GraphConvCase(2, views=1, widths=(16, 16)),
        UnprojectCase(1, views=2, joints=3, heatmap=(12, 16), shape=(2, 2, 2)),
        SoftArgmaxCase(2, joints=2, shape=(4, 4, 4)),
        SoftArgmax2dCase(1, joints=2, heatmap=(4, 6)),
        RenderHeatmapsCase(1, (4, 6), 1.3, views=1, people=2, joints=2, joint_sigmas=True),
    ),
}

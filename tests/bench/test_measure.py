import numpy as np
import pytest

from bench import measure
from bench.ops.cases import CASES
from bench.ops.op_case import make_room_scene


def test_peak_memory_includes_allocations_outside_torch():
    for megabytes in (80, 20):
        peak = measure.measure_peak_bytes(
            lambda size=megabytes: np.ones(size * 125_000).sum(), measure.CPU
        )
        assert peak / 1e6 == pytest.approx(megabytes, abs=4)


def test_graph_conv_flops_count_only_nonempty_rows():
    assert CASES["cpu"][0].count_work(4, backward=False).flops == 2 * 256 * 432 * 128 * 128


def test_first_grid_is_fully_visible_in_every_view():
    """Otherwise a kernel that skips invisible voxels would have an unfair advantage."""
    scene = make_room_scene(5, 1, 64, measure.CPU)
    assert scene.make_cameras().sees(scene.center + scene.compute_offsets()).all()

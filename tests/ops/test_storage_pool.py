"""Large CPU results reuse memory, and are ordinary tensors all the same."""

import pytest
import torch

import pose_kernels as pk
from pose_kernels.ops import memory

from .harness import assert_identical
from .problems import SMALL

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def _clear_pool():
    memory.pool.clear()


def render_large_result(x):
    keypoints = torch.tensor([x, 9.0, 1.0]).view(1, 1, 1, 1, 3)
    result = pk.render_heatmaps(keypoints, (800, 800), 2.0)
    assert result.nbytes >= memory.MIN_POOLED_BYTES
    return result


@pytest.mark.parametrize(
    "make_alias",
    [lambda x: x[0], torch.Tensor.untyped_storage, torch.Tensor.__dlpack__],
    ids=["view", "storage", "dlpack"],
)
def test_memory_is_reused_only_once_nothing_refers_to_it(make_alias):
    first = render_large_result(5.0)
    address, alias = first.data_ptr(), make_alias(first)
    del first
    second = render_large_result(50.0)
    assert second.data_ptr() != address
    del alias
    third = render_large_result(50.0)
    assert third.data_ptr() == address
    assert_identical(third, second)


@pytest.mark.parametrize("reused", [False, True])
def test_a_large_result_can_be_resized(reused):
    if reused:
        render_large_result(5.0)
    result = render_large_result(5.0)
    expected = result.clone()
    assert_identical(result.resize_(3, 1, 1, 800, 800)[:1], expected)
    result.untyped_storage().resize_(0)  # as FSDP frees a tensor
    del result
    assert_identical(render_large_result(5.0), expected)


def test_memory_that_numpy_made_unresizable_is_not_reused():
    render_large_result(5.0).numpy()
    assert render_large_result(5.0).untyped_storage().resizable()


def test_shared_memory_is_not_reused():
    """Another process may still map it."""
    render_large_result(5.0).share_memory_()
    assert not render_large_result(5.0).is_shared()


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MAX_POOL_BYTES", 6 << 20)
    results = [render_large_result(5.0) for _ in range(5)]
    assert len({result.data_ptr() for result in results}) == 5
    assert len(memory.pool._blocks) == 2


def test_a_large_result_may_be_written_in_a_graph():
    problem = SMALL["unproject"]()
    heatmaps = problem["heatmaps"].requires_grad_()
    grid = pk.VoxelGrid(problem["grid"].center, 0.03, (64, 64, 64))
    layout = torch.channels_last_3d
    with torch.inference_mode():
        pk.unproject(heatmaps, problem["cameras"], grid, memory_format=layout)
    volume = pk.unproject(heatmaps, problem["cameras"], grid, memory_format=layout)
    assert volume.nbytes >= memory.MIN_POOLED_BYTES
    assert volume.is_contiguous(memory_format=layout)
    (once,) = torch.autograd.grad(volume.sum(), heatmaps, retain_graph=True)
    (twice,) = torch.autograd.grad(volume.mul_(2).sum(), heatmaps)
    assert_identical(twice, 2 * once)

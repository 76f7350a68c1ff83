import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, default_collate

import pose_kernels as pk
from tests.random_cameras import make_fisheye_cameras, make_random_cameras, make_random_rotations


def make_grid(count=1, spacing=0.2, shape=(3, 4, 2), rotated=False):
    rotation = make_random_rotations(count) if rotated else None
    return pk.VoxelGrid(0.2 * torch.randn(count, 3), spacing, shape, rotation)


def make_sample(coefficient_count=5, rotated=False, grid_count=1):
    return {
        "heatmaps": torch.rand(3, 2, 12, 16),
        "cameras": make_random_cameras(3, coefficient_count=coefficient_count),
        "grid": make_grid(grid_count, rotated=rotated),
    }


@given(
    st.lists(st.tuples(st.sampled_from([0, 4, 5, 8]), st.booleans()), min_size=1, max_size=4),
    st.integers(1, 3),
)
def test_unproject_of_a_collated_batch_matches_its_samples(variants, grid_count):
    torch.manual_seed(0)
    samples = [make_sample(*variant, grid_count) for variant in variants]
    frame_index = torch.arange(len(samples)).repeat_interleave(grid_count)
    volumes = pk.unproject(**default_collate(samples), frame_index=frame_index)
    expected = [pk.unproject(s["heatmaps"][None], s["cameras"], s["grid"]) for s in samples]
    assert_close(volumes, torch.cat(expected), rtol=0, atol=1e-4)


def test_samples_may_differ_in_lens_model_and_spacing():
    samples = [make_sample(0), make_sample()]
    samples[1] |= {"cameras": make_fisheye_cameras(3), "grid": make_grid(spacing=0.3)}
    expected = [pk.unproject(s["heatmaps"][None], s["cameras"], s["grid"]) for s in samples]
    assert_close(pk.unproject(**default_collate(samples)), torch.cat(expected), rtol=0, atol=1e-4)


def test_optional_fields_remain_none():
    batch = default_collate([make_sample(0), make_sample(0)])
    assert batch["cameras"].distortion is None and batch["grid"].rotation is None


def test_rigs_per_frame_are_concatenated():
    clips = [make_random_cameras(2, 3), make_random_cameras(2, 3, coefficient_count=0)]
    points = torch.rand(5, 3)
    expected = torch.cat([clip.project(points)[0] for clip in clips])
    assert_close(default_collate(clips).project(points)[0], expected)


@pytest.mark.parametrize(
    ("make_batch", "message"),
    [
        (
            lambda: [make_random_cameras(3), make_random_cameras(4)],
            r"Cameras .* shapes: got \(3,\) and \(4,\)",
        ),
        (lambda: [make_random_cameras(3), make_random_cameras(1, 3)], "Cameras .* shapes"),
        (lambda: [make_grid(), make_grid(shape=(2, 2, 2))], "VoxelGrid .* shapes"),
        (lambda: [make_grid(2), make_grid(0)], "VoxelGrid .* grid counts: got 2 and 0"),
    ],
)
def test_mismatched_samples_raise(make_batch, message):
    with pytest.raises(ValueError, match=f"^cannot collate {message}"):
        default_collate(make_batch())


def test_a_worker_process_collates():
    samples = [make_sample(), make_sample(8, rotated=True)]
    (batch,) = DataLoader(samples, batch_size=2, num_workers=1, multiprocessing_context="spawn")
    assert_close(tree_leaves(batch), tree_leaves(default_collate(samples)))


def test_pin_memory_copies_every_field(monkeypatch):
    # Without an accelerator nothing can be pinned. This stub preserves strides, as torch's does.
    def copy_with_strides(tensor):
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", copy_with_strides)
    for record in (make_random_cameras(3), make_grid()):
        for old, new in zip(tree_leaves(record), tree_leaves(record.pin_memory()), strict=True):
            assert torch.equal(old, new) and old.data_ptr() != new.data_ptr()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_loader_pins_every_field():
    (batch,) = DataLoader([make_sample(), make_sample()], batch_size=2, pin_memory=True)
    assert all(leaf.is_pinned() for leaf in tree_leaves(batch))

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pose_kernels as pk
from pose_kernels.view.coverage import draw_coverage
from tests.random_cameras import make_fisheye_cameras, make_random_cameras, make_random_rotations


def make_grid(count=1):
    center = torch.zeros(count, 3, dtype=torch.float64)
    return pk.VoxelGrid(center, 0.6, (6, 7, 8), make_random_rotations(count))


@given(st.integers(0, 2**31), st.sampled_from([make_random_cameras, make_fisheye_cameras]))
def test_the_count_is_that_of_cameras_that_see_the_voxel(seed, make_cameras):
    torch.manual_seed(seed)
    cameras, grid = make_cameras(2, 3).to(torch.float64), make_grid(2)
    expected = cameras.sees(grid.points().flatten(1, 3)).sum(1).view(2, *grid.shape)
    assert pk.count_views(cameras, grid).equal(expected)
    assert pk.count_views(cameras, grid.points()[:, 0]).equal(expected[:, 0])


def test_padding_and_a_crop_remove_views():
    cameras, grid = make_random_cameras(3).to(torch.float64), make_grid(2)
    crop = {"image_to_heatmap": torch.eye(2, 3), "frame_index": [4, -1]}
    counts = pk.count_views(cameras, grid, heatmap_size=(48, 20), **crop)
    assert counts[0].equal(pk.count_views(cameras.replace(image_size=(20, 48)), grid)[0])
    assert 0 < counts[0].sum() < pk.count_views(cameras, grid)[0].sum()
    assert not counts[1].any()
    with pytest.raises(ValueError, match="heatmap_size"):
        pk.count_views(cameras, grid, **crop)


def test_the_picture_shows_central_slices_and_every_camera(tmp_path):
    cameras, grid = make_random_cameras(3), make_grid()
    counts, figure = pk.count_views(cameras, grid)[0], draw_coverage(cameras, grid)
    figure.savefig(tmp_path / "coverage.png")
    slices = counts[:, :, 4], counts[:, 3], counts[3]
    for panel, expected in zip(figure.axes[:3], slices, strict=True):
        assert panel.images[0].get_array().tolist() == expected.T.tolist()
        assert [text.get_text() for text in panel.texts] == ["0", "1", "2"]
        assert all(panel.viewLim.contains(*text.xyann) for text in panel.texts)
    assert f"no view: {(counts == 0).double().mean():.0%}" in figure.get_suptitle()


def test_the_picture_takes_one_grid():
    with pytest.raises(ValueError, match="one rig and one grid"):
        draw_coverage(make_random_cameras(3), make_grid(2))

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pose_kernels as pk

MAPPINGS = [pk.stride_mapping, pk.resize_mapping, pk.letterbox_mapping]
sizes = st.tuples(st.integers(2, 500), st.integers(2, 500))


def apply_mapping(mapping, u, v):
    return (mapping.double() @ torch.tensor([u, v, 1.0], dtype=torch.float64)).tolist()


def test_stride_mapping_divides_by_the_stride():
    assert apply_mapping(pk.stride_mapping((200, 120), (15, 50)), 8, 16) == [2, 2]


def test_resize_mapping_matches_opencv():
    pixels = np.dstack(np.meshgrid(np.arange(90.0), np.arange(60.0)))
    resized = cv2.resize(pixels, (20, 16), interpolation=cv2.INTER_LINEAR)
    mapping = pk.resize_mapping((90, 60), (16, 20))
    assert apply_mapping(mapping, *resized[5, 11]) == pytest.approx([11, 5], abs=1e-4)


@given(sizes, sizes)
def test_letterbox_mapping_centers_the_image(image, heatmap):
    mapping = pk.letterbox_mapping(image, heatmap)
    left, top = apply_mapping(mapping, -0.5, -0.5)
    right, bottom = apply_mapping(mapping, image[0] - 0.5, image[1] - 0.5)
    assert mapping[0, 0] == mapping[1, 1]
    assert [left + right, top + bottom] == pytest.approx([heatmap[1] - 1, heatmap[0] - 1], abs=1e-3)
    assert min(left, top) == pytest.approx(-0.5, abs=1e-3)


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_per_camera_image_sizes(mapping):
    images = [(64, 48), (30, 90)]
    expected = torch.stack([mapping(image, (12, 16)) for image in images])
    assert_close(mapping(torch.tensor(images), (12, 16)), expected)


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_invalid_image_size_raises(mapping):
    with pytest.raises(ValueError, match=r"^image_size "):
        mapping((64, 48, 3), (12, 16))

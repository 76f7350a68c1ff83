"""Poses to draw, and inspection of the images that `view` writes."""

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image, ImageSequence

from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.models.cli import main
from tests.models.dataset_fixtures import make_poses

JOINTS = COCO17.joint_names


def make_two_people(frame_count=10, joints=JOINTS):
    return make_poses(joints, frame_count)[:, None] + [[[0, -1, 0]], [[0, 1, 0]]]


def render_images(pose_file, output, *options):
    assert main(list(map(str, ["view", pose_file, "--out", output, *options]))) == 0
    with Image.open(output) as image:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]


def find_pixels(image, color):
    """Return the (x, y) of the pixels that are close to `color`."""
    is_close = np.abs(image - 255 * np.array(to_rgb(color))).max(-1) < 25
    return np.argwhere(is_close)[:, ::-1]

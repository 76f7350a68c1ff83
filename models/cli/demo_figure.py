"""The figure of the demo: one frame's keypoints, and the poses estimated from them."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.skeleton import COCO17
from pose_kernels.io import PoseTracks
from pose_kernels.view import Scene, Viewpoint
from pose_kernels.view.renderer import SceneRenderer, draw_lines
from pose_kernels.view.style import COLORS

_TRUTH_COLOR = (0.72, 0.74, 0.78)
_HEADING: Any = {"ha": "center", "size": "large"}
_SPAN: Any = {"left": 0.01, "right": 0.99}


def draw_demo(
    cameras: Cameras, keypoints: Tensor, truth: Tensor, results: dict[str, Tensor]
) -> Figure:
    """Draw (V, N, 17, 3) `keypoints`, and below them each titled (P, 17, 3) result over `truth`."""
    figure = Figure(figsize=(11, 7), dpi=100)
    figure.text(0.5, 0.965, "In: noisy, incomplete 2D keypoints with no identities", **_HEADING)
    row = figure.add_gridspec(1, cameras.num_views, top=0.945, bottom=0.67, wspace=0.06, **_SPAN)
    for view, people in enumerate(keypoints):
        axes = figure.add_subplot(row[view])
        joints = people[..., :2].where(people[..., 2:] > 0, torch.nan).numpy()
        draw_lines(axes, joints[:, np.array(COCO17.bones)].reshape(-1, 2, 2), COLORS["text"], 1.2)
        width, height = cameras.image_size[view].tolist()
        axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], aspect="equal")
        axes.set_xlabel(f"camera {view}")

    row = figure.add_gridspec(1, len(results), top=0.53, bottom=0.01, wspace=0.03, **_SPAN)
    # The truth and each result are the frames of one recording, so that they share a viewpoint.
    scene = Scene.from_tracks(_stack_as_tracks(truth, [*results.values()]), up=(0, 0, 1), floor=0)
    heading = f"Out: 3D poses on tiles of {scene.tile_size:g} m, over the truth in grey"
    figure.text(0.5, 0.585, heading, **_HEADING)
    for panel, title in enumerate(results):
        axes = figure.add_subplot(row[panel])
        axes.set_title(title, fontsize="medium")
        viewpoint = Viewpoint.from_scene(scene, axes.bbox.width / axes.bbox.height)
        renderer = SceneRenderer(axes, scene, viewpoint)
        renderer.draw_people(1 + panel, labels=False)
        renderer.draw_poses(scene.poses[0], _TRUTH_COLOR, outline=0.9).set_zorder(1.5)
    return figure


def _stack_as_tracks(truth: Tensor, results: list[Tensor]) -> PoseTracks:
    # In the truth's order, so that a person has one color in all panels.
    nearest = [torch.cdist(poses.flatten(1), truth.flatten(1)).argmin(1) for poses in results]
    frames = [truth, *(poses[n.argsort()] for poses, n in zip(results, nearest, strict=True))]
    poses = torch.nn.utils.rnn.pad_sequence(frames, True, torch.nan).numpy(force=True)
    count, people, joints, _ = poses.shape
    ids, confidence = np.tile(np.arange(people), (count, 1)), np.ones((count, people, joints))
    return PoseTracks(poses, confidence, ids, np.arange(count), np.array(COCO17.joint_names))

"""Run both networks on a synthetic scene, and save a figure. Needs no input files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from pose_kernels.geometry import Cameras

from ..ctp import CTP
from ..data import PoseBank, sample_scenes
from ..hourglass_gcn import RayGCN
from ..pipeline import PoseEstimator
from .outputs import check_output, check_suffix, choose_default_output, save_figure


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, help="a PNG; default: demo.png")


def run(arguments: Namespace) -> None:
    from .demo_figure import draw_demo  # matplotlib is slow to import

    output = arguments.out or choose_default_output(Path("demo.png"), "demo")
    check_suffix(output, ".png")
    check_output(output, [])
    rng = np.random.default_rng(2)  # a scene in which every camera sees every person
    rig, truth, keypoints = sample_scenes(
        PoseBank.make_walk_cycle(), rng, count=1, views=4, people=3
    )
    cameras = Cameras(rig.K[0], rig.R[0], rig.t[0], rig.image_size[0])
    ctp = CTP.pretrained()

    results = {}
    for name, gcn in (("CTP", None), ("CTP + Hourglass-GCN", RayGCN.pretrained())):
        poses = PoseEstimator(cameras, ctp, gcn)(keypoints[0]).poses
        summary = f"{name}: {len(poses)} people found"
        if len(poses):
            error = (poses[:, None] - truth).norm(dim=-1).mean(-1).amin(1).mean()
            summary += f", {1000 * error:.0f} mm from the truth"
        print(summary)
        results[summary] = poses
    save_figure(output, draw_demo(cameras, keypoints[0], truth[0], results), "demo")

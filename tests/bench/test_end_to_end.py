import re

import numpy as np
import torch

from bench import accuracy
from bench.pipeline import latency
from bench.pipeline.robust_triangulation import RobustTriangulation
from pose_kernels.models import RayGCN
from pose_kernels.models.data import PoseBank
from pose_kernels.models.training.shipped_recipes import SHIPPED_RECIPES


def compute_mean_error(poses, true_poses):
    return (poses - true_poses).norm(dim=-1).mean()


@torch.inference_mode()
def test_error_order_is_gcn_then_robust_then_plain_triangulation():
    for views, min_improvement in ((2, 0.25), (3, 0.15), (5, 0)):
        rays, true_poses = accuracy.simulate_rays(PoseBank.make_walk_cycle(), 0, 20, views)
        baseline_error = compute_mean_error(
            RobustTriangulation.tune_parameters(rays, true_poses)(rays), true_poses
        )
        assert baseline_error < compute_mean_error(rays.triangulate(), true_poses)
        assert (
            compute_mean_error(RayGCN.pretrained()(rays), true_poses)
            < (1 - min_improvement) * baseline_error
        )


def test_accuracy_command_prints_scores(data_dir, capsys):
    parts = ["--parts", "placement", "scenes", "--models", "triangulate"]
    accuracy.main(["--data", str(data_dir), *parts, "--scenes", "4"])
    printed = capsys.readouterr().out
    pcp, millimeters = re.search(r"\| 5 \| GCN \|.*\| ([\d.]+), ([\d.]+) mm", printed).groups()
    assert float(pcp) > 97 and float(millimeters) < 46
    assert re.search(r"\| `triangulate`( \| [\d.]+, [\d.]+ mm){3}", printed)


def test_latency_is_reported_relative_to_the_reference_convolution(monkeypatch, capsys):
    monkeypatch.setattr(latency, "SYNTHETIC_SIZES", [(2, 1)])
    monkeypatch.setattr(latency, "time_reference_conv3d", lambda: 0.002)
    monkeypatch.setattr(latency, "SHIPPED_RECIPES", {"gcn": SHIPPED_RECIPES["hourglass-gcn"]})
    latency.main(["--repeats=1"])
    printed = capsys.readouterr().out
    milliseconds, ratio = re.findall(r"\| 2 \| 1 \| ([\d.]+) ms, ([\d.]+) \|", printed)[0]
    assert np.isclose(float(milliseconds) / 2, float(ratio), atol=0.04)
    assert re.search(r"\| `gcn` \| \d+( \| \d+ ms){4} \|", printed)

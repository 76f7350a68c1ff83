"""The tables of docs/results.md: python -m bench.accuracy --data DIRECTORY"""

import contextlib
import io
import json
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor

import pose_kernels as pk
from bench.pipeline.robust_triangulation import RobustTriangulation
from bench.tables import Cells, print_table
from pose_kernels.geometry.rays import Rays, is_locatable
from pose_kernels.geometry.skeleton import COCO17, convert_keypoints
from pose_kernels.io import read_calibration, read_keypoints, read_poses
from pose_kernels.models import CTP, RayGCN, cli
from pose_kernels.models.data import PoseBank, sample_scenes
from pose_kernels.models.datasets import read_shelf
from pose_kernels.models.evaluation import PCPScore, score_ap, score_pcp, to_shelf_joints
from pose_kernels.models.pipeline import MODELS, PoseEstimator, World

SHELF_VIEWS, SHELF_ACTOR_COUNT = "01234", 4
PEOPLE_PER_SCENE = 3
SCENE_VIEW_COUNTS = (2, 3, 5)


def predict_shelf(shelf: Path, model: str, views: Sequence[str], degrees: float = 0) -> PCPScore:
    """Score `predict`. Unless `degrees` is 0, it runs in a rotated and translated world."""
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    translation = np.array([13.0, -7, 2]) * bool(degrees)
    cameras = json.loads((shelf / "calibration_shelf.json").read_bytes())
    for camera in cameras.values():
        camera["R"] = (camera["R"] @ rotation.T).tolist()
        camera["T"] = (rotation @ camera["T"] + 1000 * translation[:, None]).tolist()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        calibration, output = Path(directory, "calibration.json"), Path(directory, "poses.npz")
        calibration.write_text(json.dumps(cameras))
        files = ["--calibration", calibration, "--keypoints", shelf / "openpose_body25"]
        options = ["--model", model, "--views", ",".join(views), "--out", output]
        if cli.main(["predict", *map(str, files + options)]):
            raise SystemExit(1)
        return _score_on_shelf(shelf, (read_poses(output).poses - translation) @ rotation)


def _score_on_shelf(shelf: Path, poses: NDArray) -> PCPScore:
    return score_pcp(to_shelf_joints(poses, COCO17), read_shelf(shelf)[0].poses)


def _format_mean(*scores: PCPScore) -> str:
    pcp, error = np.mean([(score.mean_pcp, score.limb_error) for score in scores], 0)
    return f"{pcp:.2f}, {1000 * error:.1f} mm"


def score_view_subsets(options: Namespace) -> Iterator[Cells]:
    yield "`--model`", "Five views", "Any three", "Found: five, min of three", "People per frame"
    for model in options.models:
        predict = partial(predict_shelf, options.data / "shelf", model)
        five, threes = predict(SHELF_VIEWS), [*map(predict, combinations(SHELF_VIEWS, 3))]
        found = f"{five.found}, {min(score.found for score in threes)} of {five.labelled}"
        people = f"{five.people_per_frame:.2f}"
        yield f"`{model}`", _format_mean(five), _format_mean(*threes), found, people


def score_transformed_rigs(options: Namespace) -> Iterator[Cells]:
    yield "`--model`", "Rotated by 130° and translated", "Cameras 3, 0, 4, 2, 1"
    for model in options.models:
        predict = partial(predict_shelf, options.data / "shelf", model)
        yield f"`{model}`", _format_mean(predict(SHELF_VIEWS, 130)), _format_mean(predict("30421"))


def simulate_rays(bank: PoseBank, seed: int, scene_count: int, views: int) -> tuple[Rays, Tensor]:
    """Return the correctly associated rays and the true pose of every locatable person."""
    rng = np.random.default_rng([seed, views])
    scenes = sample_scenes(bank, rng, scene_count, views, PEOPLE_PER_SCENE)
    per_person = [Rays.from_keypoints(k, scenes.cameras) for k in scenes.keypoints.unbind(2)]
    rays = Rays(*(torch.stack(field, 1) for field in zip(*per_person, strict=True)))
    return rays.take(scenes.locatable), scenes.poses[scenes.locatable]


def read_shelf_rays(shelf: Path) -> Rays:
    """Return (frames × actors, 5 views) rays, associated according to the labels."""
    calibration = read_calibration(shelf / "calibration_shelf.json")
    keypoints = read_keypoints(shelf / "openpose_body25", calibration.names)
    points = torch.from_numpy(convert_keypoints(keypoints.points, keypoints.skeleton, COCO17))
    index = torch.from_numpy(np.load(shelf / "association.npz")["person_index"]).long()
    frame, view = torch.arange(len(index))[:, None, None], torch.arange(index.shape[2])
    actor_points = points[frame, view, index] * (index >= 0)[..., None, None]
    cameras = World(unit=0.001).to_metres(calibration.cameras).to(torch.float32)
    return Rays.from_keypoints(actor_points.flatten(0, 1), cameras)


def _score_rays(shelf: Path, method: RobustTriangulation | RayGCN, rays: Rays) -> PCPScore:
    locatable = is_locatable(rays.confidence)
    poses = torch.full((len(locatable), len(COCO17), 3), torch.nan)
    poses[locatable] = method(rays.take(locatable))
    return _score_on_shelf(shelf, poses.unflatten(0, (-1, SHELF_ACTOR_COUNT)).numpy())


def score_joint_localization(options: Namespace) -> Iterator[Cells]:
    """Compare the GCN with triangulation, both given the true association of the detections."""
    yield "Views", "Method", "Synthetic, all joints", "In two or more views", "Shelf, all subsets"
    shelf, mocap = options.data / "shelf", options.data / "cmu_mocap"
    training_bank, test_bank = (PoseBank.load(mocap, held_out) for held_out in (False, True))
    gcn, shelf_rays = RayGCN.pretrained(), read_shelf_rays(shelf)
    for views in (2, 3, 5, 8):
        rays, true_poses = simulate_rays(test_bank, 1, options.scenes, views)
        is_multi_view = (rays.confidence > 0).sum(1) >= 2
        tuning_set = simulate_rays(training_bank, 2, -(-options.scenes // 4), views)
        baseline = RobustTriangulation.tune_parameters(*tuning_set)
        for name, method in (("triangulation", baseline), ("GCN", gcn)):
            errors = 1000 * (method(rays) - true_poses).norm(dim=-1)
            scores = [
                _score_rays(shelf, method, Rays(*(field[:, subset] for field in shelf_rays)))
                for subset in combinations(range(len(SHELF_VIEWS)), views)
            ]
            means = (f"{part.mean():.1f} mm" for part in (errors, errors[is_multi_view]))
            yield views, name, *means, _format_mean(*scores) if scores else ""


def score_synthetic_scenes(options: Namespace) -> Iterator[Cells]:
    """Score the whole pipeline on held-out scenes, on which models and thresholds are selected."""
    yield "`--model`", *(f"{views} views" for views in SCENE_VIEW_COUNTS)
    bank = PoseBank.load(options.data / "cmu_mocap", held_out=True)
    for model in options.models:
        ctp = CTP.pretrained() if CTP in MODELS[model] else None
        gcn = RayGCN.pretrained() if RayGCN in MODELS[model] else None
        cells = []
        for views in SCENE_VIEW_COUNTS:
            rng = np.random.default_rng([3, views])
            scenes = sample_scenes(bank, rng, options.scenes, views, PEOPLE_PER_SCENE)
            rigs = scenes.cameras
            poses = torch.full((options.scenes, 4 * PEOPLE_PER_SCENE, len(COCO17), 3), torch.nan)
            confidence = torch.zeros(poses.shape[:2])
            for index, keypoints in enumerate(scenes.keypoints):
                rig = pk.Cameras(rigs.K[index], rigs.R[index], rigs.t[index], rigs.image_size[0])
                people = PoseEstimator(rig, ctp, gcn)(keypoints)
                poses[index, : len(people.poses)] = people.poses
                confidence[index, : len(people.poses)] = people.confidence.mean(1)
            true_poses = scenes.poses.where(scenes.locatable[..., None, None], torch.nan)
            score = score_ap(poses.numpy(), confidence.numpy(), true_poses.numpy())
            cells.append(f"{score.ap[100]:.1f}, {1000 * score.mpjpe:.1f} mm")
        yield f"`{model}`", *cells


# For each value of --parts: a title, and a generator of the table's header and then its rows.
TABLES = {
    "shelf": ("Shelf", score_view_subsets),
    "moved": ("Shelf, transformed", score_transformed_rigs),
    "placement": ("True association", score_joint_localization),
    "scenes": ("Synthetic: AP at 100 mm, error", score_synthetic_scenes),
}


@torch.inference_mode()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="contains shelf/ and cmu_mocap/")
    parser.add_argument("--parts", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--scenes", type=int, default=400, help="per view count")
    options = parser.parse_args(arguments)
    for title, generate_rows in map(TABLES.__getitem__, options.parts):
        print_table(title, generate_rows(options))


if __name__ == "__main__":
    main()

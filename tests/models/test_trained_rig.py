import json

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.spatial.transform import Rotation

from pose_kernels.geometry.skeleton import COCO17, NonHumanSkeleton
from pose_kernels.geometry.world import World
from pose_kernels.io import InputError
from pose_kernels.models import CTP
from pose_kernels.models.data.scenes import sample_rigs
from pose_kernels.models.network import encode_skeleton, resolve_skeleton
from pose_kernels.models.trained_rig import TrainedRig

NAMES = ("north", "east", "south", "west")


def make_rig(seed=0, **lens):
    """Return four cameras in millimetres."""
    cameras = sample_rigs(np.random.default_rng(seed), 1, 4).to(torch.float64)
    cameras = type(cameras)(cameras.K[0], cameras.R[0], 1000 * cameras.t[0], (1024, 768), **lens)
    return TrainedRig.from_calibration(NAMES, cameras, World(unit=0.001, floor=np.float32(0.25)))


@pytest.mark.parametrize("lens", [{}, {"distortion": [0.1, 0, 0, 0], "fisheye": [1, 0, 0, 1]}])
def test_weights_file_stores_rig(tmp_path, lens):
    network = CTP(centre_widths=(4, 4), pose_widths=(4,))
    network.save(tmp_path / "any.safetensors")
    assert CTP.load(tmp_path / "any.safetensors").rig is None
    rig = network.rig = make_rig(**lens)
    network.save(tmp_path / "rig.safetensors")
    loaded = CTP.load(tmp_path / "rig.safetensors").fuse_for_inference().rig
    assert (loaded.names, loaded.world, loaded.to_json()) == (NAMES, rig.world, rig.to_json())
    assert loaded.match_cameras(rig.cameras).views == [0, 1, 2, 3]
    assert torch.equal(loaded.make_network_cameras().t, rig.world.upright(rig.cameras).t)


@pytest.mark.parametrize("change", [{"names": ["one"]}, {"cameras": {}}, {"world": []}])
def test_invalid_rig_record_raises(tmp_path, change):
    network, path = CTP(centre_widths=(4, 4), pose_widths=(4,)), tmp_path / "rig.safetensors"
    header = {"format_version": 1, "network": "ctp", "config": network.config}
    header["rig"] = make_rig().to_json() | change
    tensors = {key: value.contiguous() for key, value in network.state_dict().items()}
    safetensors.torch.save_file(tensors, path, {"pose_kernels": json.dumps(header)})
    with pytest.raises(InputError, match=r"rig\.safetensors"):
        CTP.load(path)


@pytest.mark.parametrize("seed", range(6))
def test_matches_reordered_subset_in_any_unit(seed):
    rig, rng = make_rig(seed), np.random.default_rng(seed)
    views, unit = rng.permutation(4)[: 2 + seed % 3].tolist(), (1, 0.01, 0.001)[seed // 2]
    cameras = rig.cameras.select(views)
    cameras = cameras.replace(t=cameras.t * 0.001 / unit, image_size=(1100, 800))
    match = rig.match_cameras(cameras.to(torch.float32))
    assert (match.views, match.unit) == (views, pytest.approx(unit))


@pytest.mark.parametrize("change", ["position", "rotation", "K", "lens distortion"])
def test_changed_camera_raises_with_its_name(change):
    rig = make_rig()
    K, R, centers = (x.clone() for x in (rig.cameras.K, rig.cameras.R, rig.cameras.centers))
    distortion = torch.zeros(4, 5)
    if change == "position":
        centers[2, 0] += 100
    elif change == "rotation":
        R[2] = torch.from_numpy(Rotation.from_euler("x", 1, degrees=True).as_matrix()) @ R[2]
    elif change == "K":
        K[2, 0, 0] *= 1.02
    else:
        distortion[2, 0] = 0.05
    cameras = rig.cameras.replace(K=K, R=R, t=-(R @ centers[..., None])[..., 0])
    amount = {"position": r" \(by 0.1 m\)", "rotation": r" \(by 1°\)"}.get(change, "")
    message = f"^file: .*north, east, south, west: camera 'c' .* 'south' in {change}{amount}\\. "
    with pytest.raises(InputError, match=message):
        rig.match_cameras(cameras.replace(distortion=distortion), "abcd", "file")


def test_extra_camera_raises():
    rig = make_rig()
    with pytest.raises(InputError, match="but got cameras 0, 1, 2, 3, 4"):
        rig.match_cameras(rig.cameras.select([0, 1, 2, 3, 0]))


@pytest.mark.parametrize("skeleton", [COCO17, NonHumanSkeleton("rat", COCO17.joint_names)])
def test_skeleton_round_trips_through_json(skeleton):
    assert resolve_skeleton(json.loads(json.dumps(encode_skeleton(skeleton)))) == skeleton

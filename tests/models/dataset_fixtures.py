"""Writers of tiny datasets in the layouts of the real ones, which cannot be redistributed."""

import json

import h5py
import numpy as np
import scipy.io
import torch

from pose_kernels import Cameras
from pose_kernels.geometry.skeleton import HUMAN36M
from pose_kernels.io import PoseTracks, write_poses
from tests.random_cameras import project_with_opencv

# A person who faces -y, with z up.
BODY = {
    "pelvis": (0, 0, 0.95),
    "spine": (0, 0.02, 1.2),
    "thorax": (0, 0, 1.48),
    "neck": (0, 0, 1.43),
    "upper_neck": (0, -0.03, 1.56),
    "head_top": (0, 0, 1.74),
    "nose": (0, -0.1, 1.62),
}
for joint, (x, y, z) in {
    "eye": (0.03, -0.08, 1.66),
    "ear": (0.07, 0, 1.64),
    "shoulder": (0.18, 0, 1.43),
    "elbow": (0.24, 0.02, 1.15),
    "wrist": (0.26, -0.1, 0.92),
    "hip": (0.11, 0, 0.95),
    "knee": (0.12, -0.04, 0.52),
    "ankle": (0.13, 0.02, 0.09),
}.items():
    BODY |= {f"left_{joint}": (x, y, z), f"right_{joint}": (-x, y, z)}

H36M_VIEWS = ("54138969", "55011271", "58860488", "60457274")
# The datasets' joint orders, with this project's names. A dash is a joint that is not read.
H36M_32 = """pelvis right_hip right_knee right_ankle - - left_hip left_knee left_ankle - - -
    spine thorax upper_neck head_top - left_shoulder left_elbow left_wrist - - - - -
    right_shoulder right_elbow right_wrist - - - -"""
MPI_28 = """- - - spine pelvis thorax upper_neck head_top - left_shoulder left_elbow left_wrist - -
    right_shoulder right_elbow right_wrist - left_hip left_knee left_ankle - -
    right_hip right_knee right_ankle - -"""
MPI_17 = """head_top thorax right_shoulder right_elbow right_wrist left_shoulder left_elbow
    left_wrist right_hip right_knee right_ankle left_hip left_knee left_ankle pelvis spine
    upper_neck"""
PANOPTIC_19 = """neck nose pelvis left_shoulder left_elbow left_wrist left_hip left_knee left_ankle
    right_shoulder right_elbow right_wrist right_hip right_knee right_ankle
    left_eye left_ear right_eye right_ear"""
Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # rotates z to y


def make_poses(joints, frames):
    """Return (frames, J, 3) positions of the named `joints`, translating along x."""
    names = joints.split() if isinstance(joints, str) else joints
    pose = np.array([BODY.get(name, (0.3, 0.3, 0.3)) for name in names])
    return pose + np.arange(frames)[:, None, None] * [0.02, 0, 0]


def make_rig(views, distance=4.0, distortion=None):
    """Return cameras around the origin of a world with z up, in float64."""
    angles = 0.3 + 2 * np.pi * np.arange(views) / views
    centers = np.stack([distance * np.cos(angles), distance * np.sin(angles), 1.5 + angles / 9], 1)
    forward = [0, 0, 1] - centers
    forward /= np.linalg.norm(forward, axis=1, keepdims=True)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right, axis=1, keepdims=True)
    R = np.stack([right, np.cross(forward, right), forward], 1)
    K = np.tile([[1145.0, 0, 512], [0, 1143, 505], [0, 0, 1]], (views, 1, 1))
    return Cameras(K, R, -np.einsum("vij,vj->vi", R, centers), (1000, 1000), distortion)


def _project_poses(cameras, poses):
    pixels = project_with_opencv(cameras, torch.from_numpy(poses.reshape(-1, 3))).numpy()
    return pixels.reshape(-1, *poses.shape[:2], 2).astype("f4")


def write_tracks(path, poses, joint_names, first=0, confidence=1.0, dtype="f4", **fields):
    """Write (F, P, J, 3) `poses`. `first` is the first frame number, or all frame numbers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    present = np.isfinite(poses).any((2, 3))
    frames = first + np.arange(len(poses)) if np.isscalar(first) else np.array(first)
    ids = np.where(present, np.arange(poses.shape[1]), -1)
    confidence = np.broadcast_to((present * confidence)[..., None], poses.shape[:3])
    tracks = PoseTracks(
        poses.astype(dtype), confidence, ids, frames, np.array(joint_names), **fields
    )
    write_poses(path, tracks)
    return path


def write_actors(directory, truth):
    """Write (F, actors, 14, 3) `truth` as actorsGT.mat: one cell per actor and frame."""
    actors = np.empty((1, truth.shape[1]), object)
    for slot in range(truth.shape[1]):
        actors[0, slot] = np.empty((len(truth), 1), object)
        for frame, pose in enumerate(truth[:, slot]):
            actors[0, slot][frame, 0] = np.zeros((1, 0)) if np.isnan(pose).any() else pose
    scipy.io.savemat(directory / "actorsGT.mat", {"actor3D": actors})
    return directory / "actorsGT.mat"


def write_panoptic(directory, people, first=100):
    """Write (F, P, 19, 4) `people` as x, y, z in metres and confidence; NaN for an empty slot."""
    labels = directory / "hdPose3d_stage1_coco19"
    labels.mkdir(parents=True)
    for frame, bodies in enumerate(people * [100, 100, 100, 1], first):
        rows = [body.ravel().tolist() for body in bodies if np.isfinite(body).all()]
        document = {"version": 0.7, "bodies": [{"id": 0, "joints19": row} for row in rows]}
        (labels / f"body3DScene_{frame:08}.json").write_text(json.dumps(document))
    return directory


def write_human36m(directory, frames=6, skeleton=HUMAN36M):
    """Write the labels, keypoints and calibration of S1, S9 and S11, with one rig per subject."""
    lens = np.array([-0.2, 0.25, -0.002, 0.001, -0.003])
    rigs = {s: make_rig(4, 4 + n / 4, lens) for n, s in enumerate(("S1", "S9", "S11"))}
    lengths = {"Walking": frames, "Walking 1": frames, "Photo": frames // 2}
    poses = {action: make_poses(H36M_32, length).astype("f4") for action, length in lengths.items()}
    np.savez_compressed(directory / "data_3d_h36m.npz", positions_3d=dict.fromkeys(rigs, poses))

    def project_views(cameras, length):
        """Each view has one more frame than the previous one."""
        pixels = _project_poses(cameras, make_poses(skeleton.joint_names, length + 3))
        return [view[: length + extra] for extra, view in enumerate(pixels)]

    sides = [
        [joint for joint, name in enumerate(skeleton.joint_names) if name.startswith(side)]
        for side in ("left", "right")
    ]
    np.savez_compressed(
        directory / "data_2d_h36m_gt.npz",
        positions_2d={s: {a: project_views(rigs[s], n) for a, n in lengths.items()} for s in rigs},
        metadata={"num_joints": len(skeleton), "keypoints_symmetry": sides},
    )
    intrinsics = {"calibration_matrix": rigs["S1"].K[0].tolist(), "distortion": lens.tolist()}
    extrinsics = {
        subject: {
            view: {"R": R.tolist(), "t": (1000 * t[:, None]).tolist()}
            for view, R, t in zip(H36M_VIEWS, cameras.R, cameras.t, strict=True)
        }
        for subject, cameras in rigs.items()
    }
    document = {"intrinsics": dict.fromkeys(H36M_VIEWS, intrinsics), "extrinsics": extrinsics}
    (directory / "camera-parameters.json").write_text(json.dumps(document))
    return directory


def write_3dhp_studio(directory, frames=5, views=14):
    """Write a take such as S8/Seq1, in a world with y up."""
    directory.mkdir(parents=True)
    cameras, poses = make_rig(views), make_poses(MPI_28, frames)
    in_cameras = 1000 * cameras.to_camera(torch.from_numpy(poses.reshape(-1, 3))).numpy()
    cells = {name: np.empty((views, 1), object) for name in ("annot2", "annot3", "univ_annot3")}
    lines = ["Skeletool Camera Calibration File V1.0"]
    for view, pixels in enumerate(_project_poses(cameras, poses)):
        cells["annot2"][view, 0] = pixels.reshape(frames, 56)
        cells["annot3"][view, 0] = in_cameras[view].reshape(frames, 84)
        cells["univ_annot3"][view, 0] = 0.9 * cells["annot3"][view, 0]
        K, pose = np.eye(4), np.eye(4)
        K[:3, :3], pose[:3, 3] = cameras.K[view].numpy(), 1000 * cameras.t[view].numpy()
        pose[:3, :3] = cameras.R[view].numpy() @ Y_UP.T
        lines += [f"name          {view}", "  sensor      10 10", "  size        2048 2048"]
        lines += ["  animated    0", f"  intrinsic   {' '.join(map(str, K.ravel()))} "]
        lines += [f"  extrinsic   {' '.join(map(str, pose.ravel()))} ", "  radial      0"]
    (directory / "camera.calibration").write_text("\r\n".join(lines))
    scipy.io.savemat(directory / "annot.mat", cells)


def write_3dhp_test(directory, valid):
    """Write a take such as TS1, in MATLAB 7.3's HDF5, which stores the axes in reverse."""
    directory.mkdir(parents=True)
    poses = 1000 * make_poses(MPI_17, len(valid))[:, None]
    with h5py.File(directory / "annot_data.mat", "w", userblock_size=512) as file:
        file["valid_frame"] = np.array(valid, float)[:, None]
        file["univ_annot3"], file["annot3"] = poses, 1.1 * poses

"""Random cameras, and OpenCV's projection as a reference."""

import cv2
import numpy as np
import torch

import pose_kernels as pk

_DISTORTION = torch.tensor([-0.2, 0.06, 3e-3, -2e-3, 0.02, 0.05, -0.02, 0.01])
_FISHEYE_DISTORTION = torch.tensor([-0.06, 0.02, -0.01, -0.004])


def make_random_rotations(*shape):
    """Random rotation matrices, (*shape, 3, 3)."""
    generator = torch.randn(*shape, 3, 3, dtype=torch.float64)
    return torch.linalg.matrix_exp(generator - generator.mT).float()


def make_random_cameras(*shape, coefficient_count=5, skew=0.0, image_size=(64, 48), distance=3.0):
    """Cameras that look roughly at the origin, and see about a metre to each side of it."""
    K = torch.tensor([[70, skew, 31.5], [0, 72, 23.5], [0, 0, 1]]).repeat(*shape, 1, 1)
    K[..., :2, :] *= 0.9 + 0.2 * torch.rand(*shape, 2, 3)
    t = torch.tensor([0, 0, distance]) + 0.2 * torch.randn(*shape, 3)
    distortion = _DISTORTION[:coefficient_count] * (0.5 + torch.rand(*shape, coefficient_count))
    return pk.Cameras(
        K, make_random_rotations(*shape), t, image_size, distortion if coefficient_count else None
    )


def make_fisheye_cameras(*shape, fisheye=True, **options):
    """Wide cameras near the origin, which see 60° or more to each side."""
    cameras = make_random_cameras(*shape, **{"coefficient_count": 4, "distance": 1.2} | options)
    K, distortion = cameras.K.clone(), cameras.distortion.clone()
    K[..., :2, :2] *= 0.4
    distortion[..., :4] = _FISHEYE_DISTORTION * (0.5 + torch.rand(*shape, 4))
    return cameras.replace(K=K, distortion=distortion, fisheye=fisheye)


def make_projection(cameras):
    """Return the matrices K [R | t]."""
    return cameras.K @ torch.cat([cameras.R, cameras.t[..., None]], dim=-1)


def project_with_opencv(cameras, points):
    """(V, N, 2) pixels of (N, 3) points by OpenCV, which ignores skew."""
    K, R, t, points = (x.double().numpy() for x in (cameras.K, cameras.R, cameras.t, points))
    distortion = (
        [None] * len(K) if cameras.distortion is None else cameras.distortion.double().numpy()
    )

    def project(view):
        if cameras.fisheye is None or not cameras.fisheye[view]:
            return cv2.projectPoints(points, R[view], t[view], K[view], distortion[view])[0]
        in_camera, zero = points @ R[view].T + t[view], np.zeros(3)
        return cv2.fisheye.projectPoints(
            in_camera[None], zero, zero, K[view], distortion[view, :4]
        )[0]

    return torch.from_numpy(np.stack([project(view).reshape(-1, 2) for view in range(len(K))]))

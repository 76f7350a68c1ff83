import pytest
import torch

import pose_kernels as pk
from tests.random_cameras import make_projection, make_random_cameras

pytest.importorskip("onnxruntime")


class SeeAndTriangulate(torch.nn.Module):
    def forward(self, K, R, t, distortion, points, pixels):
        rational = pk.Cameras(K, R, t, (64, 48), distortion)
        polynomial = pk.Cameras(K, R, t, (64, 48), distortion[:, :5])
        return rational.sees(points), polynomial.sees(points), pk.triangulate(pixels, polynomial)


def test_distorted_cameras_agree_in_onnxruntime():
    rig = make_random_cameras(3, coefficient_count=8)
    rig.distortion[:, 0], rig.distortion[:, 4] = -0.5, 0
    points = 3 * torch.randn(500, 3)
    pixels, depth = rig.project(points)
    inside = (depth > 0) & ((pixels >= 0) & (pixels < rig.image_size[:, None])).all(-1)
    assert (inside & ~rig.sees(points)).any(), "no point is folded back into the image"

    pixels = rig.project(torch.rand(4, 3) - 0.5)[0]
    module, inputs = (
        SeeAndTriangulate().eval(),
        (rig.K, rig.R, rig.t, rig.distortion, points, pixels),
    )
    results = torch.onnx.export(module, inputs, verbose=False)(*inputs)
    torch.testing.assert_close(tuple(results), module(*inputs), rtol=0, atol=1e-4)


class Decompose(torch.nn.Module):
    def forward(self, projection):
        cameras = pk.Cameras.from_projection(projection, (64, 48), negative_determinant="negate")
        return cameras.K, cameras.R, cameras.t


def test_from_projection_agrees_in_onnxruntime():
    rig = make_random_cameras(2, coefficient_count=0)
    projection = make_projection(rig) * torch.tensor([2, -3])[:, None, None]
    results = torch.onnx.export(Decompose().eval(), (projection,), verbose=False)(projection)
    torch.testing.assert_close(tuple(results), (rig.K, rig.R, rig.t), rtol=0, atol=1e-4)

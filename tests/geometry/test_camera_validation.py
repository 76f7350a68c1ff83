"""Mirrored and invalid cameras, and validation under tracing, transforms and graph capture."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import normalize, pad
from torch.testing import assert_close

import pose_kernels as pk
from tests.random_cameras import make_projection, make_random_cameras

seeds = st.integers(0, 2**31)
IMAGE_SIZE = (64, 48)
FLIP_X = torch.tensor([[-1.0, 0, 63], [0, 1, 0], [0, 0, 1]])
FLIP_Y = torch.tensor([[1.0, 0, 0], [0, -1, 47], [0, 0, 1]])
MIRRORS = {
    "horizontal flip": lambda P: FLIP_X.to(P) @ P,
    "vertical flip": lambda P: FLIP_Y.to(P) @ P,
    "left-handed world": lambda P: P[..., [1, 0, 2, 3]],
}


@given(seeds, st.sampled_from(list(MIRRORS)), st.sampled_from([1e-6, 1.0, 1e6]))
def test_mixed_batch_of_mirrored_cameras_matches_its_matrices(seed, mirror, scale):
    torch.manual_seed(seed)
    matrices = make_projection(make_random_cameras(2, 3, skew=5.0).to(torch.float64))
    matrices[1, :2] = MIRRORS[mirror](matrices[1, :2])
    cameras = pk.Cameras.from_projection(
        scale * matrices, IMAGE_SIZE, negative_determinant="mirror"
    )
    points = torch.rand(2, 7, 3, dtype=torch.float64) - 0.5
    homogeneous = pad(points, (0, 1), value=1.0)[:, None] @ matrices.mT
    pixels = homogeneous[..., :2] / homogeneous[..., 2:]

    assert_close(cameras.project(points), (pixels, homogeneous[..., 2]), rtol=1e-6, atol=1e-6)
    assert_close(cameras.R.det(), torch.ones(2, 3, dtype=torch.float64))
    assert_close(cameras.centers, torch.linalg.solve(matrices[..., :3], -matrices[..., 3]))
    directions = normalize(points[:, None] - cameras.centers[:, :, None], dim=-1)
    assert_close(cameras.rays(pixels), directions)
    assert_close(pk.triangulate(pixels, cameras), points)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_flipping_the_heatmaps_and_the_matrices_keeps_the_volume(backend):
    rig, heatmaps = (
        make_random_cameras(3, coefficient_count=0, distance=5.0),
        torch.rand(1, 3, 2, 48, 64),
    )
    grid = pk.VoxelGrid(torch.zeros(1, 3), 0.1, (4, 5, 6))
    flipped = pk.Cameras.from_projection(
        FLIP_X @ make_projection(rig), IMAGE_SIZE, negative_determinant="mirror"
    )
    with pk.use_backend(backend):
        volume = pk.unproject(heatmaps.flip(-1), flipped, grid)
        assert volume.min() > 0
        assert_close(volume, pk.unproject(heatmaps, rig, grid), rtol=0, atol=1e-4)


@pytest.mark.parametrize("negative_determinant", ["mirror", "negate"])
def test_from_projection_is_differentiable(negative_determinant):
    def decompose(matrices):
        cameras = pk.Cameras.from_projection(
            matrices, IMAGE_SIZE, negative_determinant=negative_determinant
        )
        return cameras.K, cameras.R, cameras.t

    matrices = (
        make_projection(make_random_cameras(2)).double() * torch.tensor([1, -1])[:, None, None]
    )
    assert torch.autograd.gradcheck(decompose, matrices.requires_grad_())


@pytest.mark.parametrize(
    "transform_matrix", [*MIRRORS.values(), torch.neg], ids=[*MIRRORS, "negated"]
)
def test_a_negative_determinant_raises_without_the_argument(transform_matrix):
    matrices = make_projection(make_random_cameras(3))
    matrices[1] = transform_matrix(matrices[1])
    with pytest.raises(ValueError, match="negative_determinant='mirror'"):
        pk.Cameras.from_projection(matrices, IMAGE_SIZE)
    with pytest.raises(ValueError, match=r"^negative_determinant must be .* got 'flip'"):
        pk.Cameras.from_projection(matrices, IMAGE_SIZE, negative_determinant="flip")


@pytest.mark.parametrize("negative_determinant", [None, "mirror", "negate"])
@pytest.mark.parametrize(
    ("index", "make_value"),
    [
        pytest.param(2, lambda P: torch.tensor([0, 0, 0, 1.0]), id="affine"),
        pytest.param(2, lambda P: 0.3 * P[0] - 0.7 * P[1], id="singular"),
        pytest.param(..., lambda P: 0, id="zero"),
        pytest.param((0, 1), lambda P: math.nan, id="nan"),
        pytest.param((1, 1), lambda P: math.inf, id="inf"),
        pytest.param((0, 3), lambda P: math.inf, id="inf translation"),
    ],
)
def test_a_degenerate_projection_raises(index, make_value, negative_determinant):
    matrices = make_projection(make_random_cameras(3))
    matrices[1][index] = make_value(matrices[1])
    with pytest.raises(ValueError, match=r"^projection must be finite"):
        pk.Cameras.from_projection(matrices, IMAGE_SIZE, negative_determinant=negative_determinant)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize("pixel_size", [1, 1 / 64], ids=["pixels", "normalized"])
def test_a_transposed_intrinsic_matrix_raises(convert, pixel_size):
    rig = make_random_cameras(2, 3, skew=1.0)
    rig.K[..., :2, :] *= pixel_size
    rig.K[1, 2] = rig.K[1, 2].T + 1e-9
    with pytest.raises(ValueError, match=r"^K is transposed"):
        pk.Cameras(convert(rig.K), rig.R, rig.t, IMAGE_SIZE)


@pytest.mark.parametrize("image_size", [(0, 48), [64, -1], (math.nan, 48), torch.zeros(2)])
def test_a_shared_image_size_must_be_positive(image_size):
    rig = make_random_cameras(3)
    with pytest.raises(ValueError, match=r"^image_size must be positive"):
        pk.Cameras(rig.K, rig.R, rig.t, image_size)


@given(seeds, st.sampled_from([1e-6, 1e-2, 1.0]))
def test_perturbed_and_scaled_cameras_are_accepted(seed, noise):
    torch.manual_seed(seed)
    rig = make_random_cameras(3)
    for K in (rig.K, rig.K / 4, torch.eye(3)):
        K, R = (matrix + noise * torch.randn(3, 3, 3) for matrix in (K, rig.R))
        assert torch.equal(pk.Cameras(K, R, rig.t, IMAGE_SIZE).K, K)


@pytest.mark.parametrize("padding", [0, math.nan])
def test_padded_camera_is_accepted_and_has_no_visible_points(padding):
    fields = [x.clone() for x in vars(make_random_cameras(3)).values() if x is not None]
    for field in fields:
        field[1] = padding
    assert pk.Cameras(*fields).sees(torch.zeros(1, 3))[:, 0].tolist() == [True, False, True]


class BuildCameras(torch.nn.Module):
    def forward(self, projection, K):
        cameras = pk.Cameras.from_projection(projection, IMAGE_SIZE).replace(K=K)
        return cameras.K[..., 0] + cameras.centers


def make_inputs(*rig_shape):
    rig = make_random_cameras(*rig_shape)
    return make_projection(rig), rig.K


TRACERS = {
    "compile": lambda module, inputs: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_code_asserts_at_run_time(tracer):
    projection, K = inputs = make_inputs(3)
    traced = TRACERS[tracer](BuildCameras(), inputs)
    assert_close(traced(*inputs), BuildCameras()(*inputs))
    with pytest.raises(RuntimeError, match="K is transposed"):
        traced(projection, K.mT.contiguous())
    with pytest.raises(RuntimeError, match="negative determinant"):
        traced(-projection, K)


# torch scripts its forward-mode decompositions on first use.
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is:FutureWarning")
def test_function_transforms_check_every_sample():
    projection, K = inputs = make_inputs(2, 3)
    build = BuildCameras()
    assert_close(torch.vmap(build)(*inputs), build(*inputs))
    compiled = torch.compile(torch.vmap(build), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), build(*inputs))
    jacobian = torch.vmap(torch.func.jacfwd(build))
    assert jacobian(*inputs).isfinite().all()
    projection[1, 2] *= -1
    with pytest.raises(ValueError, match="negative determinant"):
        jacobian(projection, K)


def test_meta_and_fake_tensors_pass_validation():
    inputs = make_inputs(3)
    assert BuildCameras()(*(tensor.to("meta") for tensor in inputs)).is_meta
    mode = FakeTensorMode()
    assert BuildCameras()(*map(mode.from_tensor, inputs)).shape == (3, 3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_validation_and_visibility_are_captured_in_a_cuda_graph():
    """Capture fails on any host synchronization."""
    projection, K = (tensor.cuda() for tensor in make_inputs(3))
    points, distortion = torch.randn(50, 3, device="cuda"), 0.2 * torch.randn(8, device="cuda")

    def compute_visibility():
        cameras = pk.Cameras.from_projection(projection, IMAGE_SIZE)
        return cameras.replace(K=K, distortion=distortion).sees(points)

    expected, graph = compute_visibility(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        visible = compute_visibility()
    graph.replay()
    assert torch.equal(visible, expected)

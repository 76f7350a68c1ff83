"""The rig and the world that a network was trained for, as its weights file records them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.world import UNITS, World, transform_cameras
from pose_kernels.io.files import InputError

# The tolerances admit the rounding of another file format, but not another calibration.
_POSITION_TOLERANCE = 0.002  # of the largest distance between two cameras
_ROTATION_TOLERANCE = 0.2  # degrees
_K_TOLERANCE = 0.002  # of the focal length
_DISTORTION_TOLERANCE = 0.002
_MAX_COEFFICIENT_COUNT = 8
_CAMERA_FIELDS = ("K", "R", "t", "image_size", "distortion", "fisheye")


class RigMatch(NamedTuple):
    """How a calibration corresponds to a `TrainedRig`.

    Its point X is at `axes @ (unit * X - origin)` in the network's frame, in metres.
    """

    views: list[int]  # for each of its cameras, the index of the trained one
    unit: float  # metres per unit of the calibration
    axes: NDArray  # (3, 3)
    origin: NDArray  # (3,) in metres


class TrainedRig(NamedTuple):
    """The cameras that a network was trained with, in the order of its views."""

    names: tuple[str, ...]
    cameras: Cameras  # as calibrated: in the calibration's unit and axes
    world: World
    # The network's z-up frame, as `World.compute_frame` returns it.
    axes: NDArray
    origin: NDArray

    @classmethod
    def from_calibration(cls, names: Sequence[str], cameras: Cameras, world: World) -> Self:
        """Record `cameras`, for a network that is trained in the frame of `world.upright`."""
        cameras = cameras.to("cpu", torch.float64)
        return cls(tuple(names), cameras, world, *world.compute_frame(cameras))

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Invert `to_json`."""
        fields = record["cameras"] | {"K": np.array(record["cameras"]["K"], np.float64)}
        world: dict[str, Any] = {
            k: tuple(x) if isinstance(x, list) else x for k, x in record["world"].items()
        }
        axes, origin = (np.array(record[key], np.float64) for key in ("axes", "origin"))
        rig = cls(tuple(record["names"]), Cameras(**fields), World(**world), axes, origin)
        if (len(rig.names), *axes.shape, *origin.shape) != (*rig.cameras.K.shape[:-2], 3, 3, 3):
            raise ValueError("the rig must have one name per camera, 3 × 3 axes and a 3D origin")
        return rig

    def to_json(self) -> dict[str, Any]:
        """Return the fields as lists, numbers and strings."""
        cameras = {name: getattr(self.cameras, name) for name in _CAMERA_FIELDS}
        return {
            "names": list(self.names),
            "cameras": {name: x.tolist() for name, x in cameras.items() if x is not None},
            "world": {name: np.asarray(x).tolist() for name, x in self.world._asdict().items()},
            "axes": self.axes.tolist(),
            "origin": self.origin.tolist(),
        }

    def make_network_cameras(self) -> Cameras:
        """Return the cameras in the network's frame, in float32 metres."""
        cameras = transform_cameras(self.cameras, self.world.unit, self.axes, self.origin)
        return cameras.to(torch.float32)

    def match_cameras(
        self,
        cameras: Cameras,
        names: Sequence[str] | None = None,
        source: str | Path = "the network",
    ) -> RigMatch:
        """Identify `cameras` among the trained ones by their parameters.

        They may be a subset, in another order, under other names and in another length unit.
        Image sizes are not compared, since some calibrations only estimate them.

        Args:
            cameras: V cameras, in the trained calibration's axes.
            names: their names for the error message; by default their indices.
            source: the weights file, for the error message.

        Raises:
            InputError: naming the first camera that is not one of this rig's, and the difference.
        """
        cameras = cameras.to("cpu", torch.float64)
        names = names or [str(view) for view in range(cameras.num_views)]
        prefix = f"{source}: trained for another rig, with cameras {', '.join(self.names)}"
        remedy = "Use that rig's calibration, or train for this one"
        if cameras.num_views > len(self.names):
            raise InputError(f"{prefix}, but got cameras {', '.join(names)}. {remedy}")
        ratios = dict.fromkeys([1.0, *(unit / self.world.unit for unit in UNITS.values())])
        candidates = [(ratio, *self._assign_views(cameras, ratio)) for ratio in ratios]
        ratio, views, excess = min(candidates, key=lambda item: np.log1p(item[2]).sum())
        if (excess <= 1).all():
            return RigMatch(views, ratio * self.world.unit, self.axes, self.origin)

        view = int((excess > 1).any(1).argmax())
        offset = ratio * cameras.centers[view] - self.cameras.centers[views[view]]
        descriptions = (
            f"position (by {self.world.unit * offset.norm():.3g} m)",
            f"rotation (by {excess[view, 1] * _ROTATION_TOLERANCE:.3g}°)",
            "K",
            "lens distortion",
        )
        changes = [text for text, x in zip(descriptions, excess[view], strict=True) if x > 1]
        raise InputError(
            f"{prefix}: camera {names[view]!r} differs from its {self.names[views[view]]!r} in "
            f"{' and '.join(changes)}. {remedy}"
        )

    def _assign_views(self, cameras: Cameras, ratio: float) -> tuple[list[int], NDArray]:
        """Return the most similar trained cameras, and the (V, 4) differences in tolerances.

        The differences are in position, rotation, K and lens. `ratio` scales the positions.
        """
        from scipy.optimize import linear_sum_assignment  # slow to import

        trained = self.cameras
        baseline = torch.cdist(trained.centers, trained.centers).max().clamp_min(1e-9)
        position = (ratio * cameras.centers[:, None] - trained.centers).norm(dim=-1) / baseline
        # The Frobenius distance of two rotations is 2√2 sin(angle / 2).
        sine = (cameras.R[:, None] - trained.R).norm(dim=(-2, -1)) / 8**0.5
        intrinsics = (cameras.K[:, None] - trained.K).abs().amax((-2, -1)) / trained.K[:, 1, 1]
        lens = (_pack_lenses(cameras)[:, None] - _pack_lenses(trained)).abs().amax(-1)
        differences = (
            position / _POSITION_TOLERANCE,
            2 * sine.clamp_max(1).asin().rad2deg() / _ROTATION_TOLERANCE,
            intrinsics.abs() / _K_TOLERANCE,
            lens / _DISTORTION_TOLERANCE,
        )
        excess = torch.stack(differences, -1).nan_to_num(1e9).numpy()
        # The logarithm keeps one displaced camera from changing the others' assignment.
        rows, views = linear_sum_assignment(np.log1p(excess).sum(-1))
        return views.tolist(), excess[rows, views]


def _pack_lenses(cameras: Cameras) -> torch.Tensor:
    """Return each camera's (V, 9) distortion coefficients and fisheye flag."""
    zeros = cameras.t.new_zeros(cameras.num_views, 1)
    distortion = zeros if cameras.distortion is None else cameras.distortion
    fisheye = zeros if cameras.fisheye is None else cameras.fisheye[:, None].to(zeros.dtype)
    padding = _MAX_COEFFICIENT_COUNT - distortion.shape[1]
    return torch.cat([functional.pad(distortion, (0, padding)), fisheye], 1)

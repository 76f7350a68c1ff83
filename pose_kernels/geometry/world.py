"""A calibration's unit, vertical and floor, and the transform to the networks' z-up frame."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .cameras import Cameras

Direction = tuple[float, ...]

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254, "ft": 0.3048}
AXES = {
    sign + name: tuple(factor * float(name == other) + 0.0 for other in "xyz")
    for name in "xyz"
    for sign, factor in (("", 1), ("-", -1))
}
_SUPPORTED_BODY_SCALES = (0.7, 1.25)  # the range of `World.body` that the estimator is tuned for


class World(NamedTuple):
    """The properties of a calibration's coordinate system that its file does not state.

    Attributes:
        unit: metres per unit of length.
        up: the vertical, in the calibration's axes.
        floor: the floor's height along `up` in metres, or None if unknown.
        body: the subjects' size relative to an adult's.
        measured_up: `up` as measured from the people, before it was snapped to an axis. The
            networks use it, so that their results are invariant to a rotation of the world.
        is_human: false if the subjects have an animal's proportions, whatever their joints' names.
    """

    unit: float = 1.0
    up: Direction = AXES["z"]
    floor: float | None = None
    body: float = 1.0
    measured_up: Direction | None = None
    is_human: bool = True

    @property
    def estimator_scale(self) -> float:
        """The factor that scales bodies of any size, such as a mouse's, to the supported range."""
        return float(np.clip(self.body, *_SUPPORTED_BODY_SCALES)) / self.body

    def to_metres(self, cameras: Cameras) -> Cameras:
        """Return the calibration's `cameras` in metres, with the same axes and origin."""
        return transform_cameras(cameras, self.unit, np.eye(3), np.zeros(3))

    def upright(self, cameras: Cameras) -> Cameras:
        """Return the calibration's `cameras` in float32 metres, in `compute_frame`'s z-up frame."""
        return transform_cameras(cameras, self.unit, *self.compute_frame(cameras)).to(torch.float32)

    def compute_frame(self, cameras: Cameras) -> tuple[NDArray, NDArray]:
        """Compute a z-up frame from the rig, independent of the calibration's axes and origin.

        Returns:
            The (3, 3) axes as rows, and the (3,) origin in metres: the intersection of the optical
            axes, projected onto the floor if that is known.
        """
        up = np.array(self.measured_up or self.up)
        up = up / np.linalg.norm(up)
        right, _, forward = cameras.R.double().numpy().swapaxes(0, 1)
        # The small terms break the tie where the viewing directions cancel.
        heading = forward.sum(0) + 1e-4 * forward[0] + 1e-8 * right[0]
        origin = self.unit * intersect_optical_axes(cameras)
        if self.floor is not None:
            origin += (self.floor - origin @ self.up) * up
        return make_z_up_axes(up, heading), origin

    def describe(self) -> str:
        """Return a summary such as "unit mm, up -y, floor at 0.00 m"."""
        unit = {metres: name for name, metres in UNITS.items()}.get(self.unit, f"{self.unit:g} m")
        floor = "" if self.floor is None else f", floor at {self.floor:.2f} m"
        return f"unit {unit}, up {format_direction(self.up)}{floor}"


def format_direction(direction: Direction | NDArray) -> str:
    """Return the key in `AXES`, or else the components as "X,Y,Z"."""
    names = {axis: name for name, axis in AXES.items()}
    return names.get(tuple(direction), ",".join(f"{part:.3f}" for part in direction))


def make_z_up_axes(up: NDArray, heading: NDArray) -> NDArray:
    """Return (3, 3) axes as rows: z is the unit vector `up`, and x points toward `heading`."""
    y = np.cross(up, heading)
    y /= np.linalg.norm(y)
    return np.stack([np.cross(y, up), y, up])


def transform_cameras(cameras: Cameras, scale: float, axes: NDArray, origin: NDArray) -> Cameras:
    """Return float64 cameras for the world in which a point X is at `axes @ (scale X - origin)`."""
    cameras = cameras.to(torch.float64)
    t = scale * cameras.t + cameras.R @ torch.from_numpy(origin)
    return cameras.replace(R=cameras.R @ torch.from_numpy(axes.T), t=t)


def intersect_optical_axes(cameras: Cameras) -> NDArray:
    """Return the (3,) point nearest to all optical axes, near the cameras if they are parallel."""
    centers, forward = cameras.centers.double().numpy(), cameras.R[:, 2].double().numpy()
    projectors = 1.001 * np.eye(3) - forward[:, :, None] * forward[:, None]
    return np.linalg.solve(projectors.sum(0), np.einsum("vij,vj->i", projectors, centers))

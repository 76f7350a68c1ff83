"""A rig of calibrated cameras."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .distortion import compute_fold_radius_squared, distort, undistort
from .projection_matrix import NegativeDeterminant, decompose_projection
from .tensor_record import (
    TensorRecord,
    as_geometry_tensor,
    check_shape,
    is_number_sequence,
    map_tensors,
)
from .value_checks import raise_if_any

# A transposed K has its principal point in the last row, and zeros in the last column. These
# margins prevent false positives for a K with noise on every element.
_MIN_TRANSPOSED_PRINCIPAL_POINT = 0.1
_MIN_TRANSPOSED_RATIO = 1e6


def apply_matrix(matrix: Tensor, points: Tensor) -> Tensor:
    """Multiply (..., N, J) `points` by a (..., I, J) `matrix`, giving (..., N, I).

    Elementwise ops replace a matmul, which autocast and TF32 would round.
    """
    columns = zip(matrix[..., None, :, :].unbind(-1), points[..., None, :].unbind(-1), strict=True)
    first, *rest = [column * coordinate for column, coordinate in columns]
    return sum(rest, first)


def _check_not_transposed(K: Tensor) -> None:
    magnitude = K.detach().abs()
    excess = magnitude[..., 2, :2].sub(magnitude[..., :2, 2], alpha=_MIN_TRANSPOSED_RATIO)
    raise_if_any(
        excess > _MIN_TRANSPOSED_PRINCIPAL_POINT,
        "K is transposed, as MATLAB stores it: the principal point belongs in the last column. "
        "Pass K.mT, and check whether R is transposed too",
    )


def _check_shared_image_size(image_size: Any) -> None:
    """Require a shared `image_size` to be positive. A per-camera size may be 0, as padding."""
    message = "image_size must be positive"
    if is_number_sequence(image_size):
        if not all(size > 0 for size in image_size):
            raise ValueError(message)
    elif getattr(image_size, "ndim", None) == 1:
        raise_if_any(~(as_geometry_tensor(image_size) > 0), message)


def _to_fisheye_mask(fisheye: Any, K: Tensor) -> Tensor | None:
    """Return None where no camera can be a fisheye, so that other lenses pay nothing for it."""
    if fisheye is None or fisheye is False:
        return None
    mask = as_geometry_tensor(fisheye, K) != 0
    check_shape("fisheye", mask, (), K.shape[-3:-2], K.shape[:-2])
    if is_number_sequence(fisheye) and not any(fisheye):
        return None
    return mask.expand(K.shape[:-2])


class Cameras(TensorRecord):
    """V cameras in OpenCV's model, `x_cam = R X + t`, or B × V for a rig per frame.

    Args:
        K: (V, 3, 3) intrinsics in pixels, skew included. The last row is assumed to be (0, 0, 1),
            but a transposed K raises. A negative fx mirrors the image.
        R: (V, 3, 3) rotations from the world to each camera.
        t: (V, 3) translations, in any length unit. These are not the cameras' centres.
        image_size: (width, height) in pixels, one pair or one per camera.
        distortion: (V, 4, 5 or 8) coefficients in OpenCV's order.
        fisheye: one bool, or one per camera: the lens follows `cv2.fisheye`, whose four
            coefficients come first in `distortion`. Stored as a (V,) bool tensor, or None.

    Each may have a leading B. All take the dtype (at least float32) and device of `K`, and are
    stored broadcast to one leading shape. Invalid values raise `ValueError` on the CPU, and fail an
    asynchronous assertion on a GPU or in compiled code.
    """

    _tensors = ("K", "R", "t", "image_size", "distortion", "fisheye")
    fisheye: Tensor | None = None

    def __init__(
        self, K: Any, R: Any, t: Any, image_size: Any, distortion: Any = None, fisheye: Any = False
    ) -> None:
        self._set_fields(K, R, t, image_size, distortion, fisheye)
        _check_not_transposed(self.K)
        _check_shared_image_size(image_size)

    def _set_fields(
        self, K: Any, R: Any, t: Any, image_size: Any, distortion: Any, fisheye: Any
    ) -> None:
        """Convert the fields, check their shapes and broadcast them. No value is read."""
        K = as_geometry_tensor(K)
        R, t, image_size = (as_geometry_tensor(value, K) for value in (R, t, image_size))
        if K.ndim not in (3, 4) or K.shape[-2:] != (3, 3):
            raise ValueError(f"K must have shape (V, 3, 3) or (B, V, 3, 3), got {tuple(K.shape)}")
        if t.shape[-1:] != (3,):
            raise ValueError(f"t must have shape (V, 3) or (B, V, 3), got {tuple(t.shape)}")
        view_count = K.shape[-3]
        batch_shape = (K.shape[:-3] or R.shape[:-3] or t.shape[:-2])[:1]
        rig_shape = (*batch_shape, view_count)
        check_shape("R", R, (view_count, 3, 3), (*rig_shape, 3, 3))
        check_shape("t", t, (view_count, 3), (*rig_shape, 3))
        check_shape("image_size", image_size, (2,), (view_count, 2), (*rig_shape, 2))
        self.K: Tensor = K.expand(*rig_shape, 3, 3)
        self.R: Tensor = R.expand(*rig_shape, 3, 3)
        self.t: Tensor = t.expand(*rig_shape, 3)
        self.image_size: Tensor = image_size.expand(*rig_shape, 2)
        self.fisheye = _to_fisheye_mask(fisheye, self.K)
        if distortion is None and self.fisheye is not None:
            distortion = K.new_zeros(4)
        self.distortion: Tensor | None = None
        if distortion is not None:
            distortion = as_geometry_tensor(distortion, K)
            count = distortion.shape[-1] if distortion.ndim else 1
            if count not in (4, 5, 8):
                raise ValueError(f"distortion must have 4, 5 or 8 coefficients, got {count}")
            allowed_shapes = (count,), (view_count, count), (*rig_shape, count)
            check_shape("distortion", distortion, *allowed_shapes)
            self.distortion = distortion.expand(*rig_shape, count)

    @classmethod
    def from_projection(
        cls,
        projection: Any,
        image_size: Any,
        *,
        negative_determinant: NegativeDeterminant | None = None,
    ) -> Self:
        """Decompose projection matrices K [R | t]. Affine, singular and non-finite ones raise.

        Args:
            projection: (V, 3, 4) or (B, V, 3, 4), of any scale.
            image_size: (width, height) in pixels, one pair or one per camera.
            negative_determinant: what a negative determinant of the left 3 × 3 block means.
                "mirror": a flipped image or a left-handed world; depth keeps the sign of the third
                row, and fx is negative. "negate": the matrix was scaled by a negative number.
                Without it, such a matrix raises. Other matrices of the batch are not affected.

        Returns:
            Cameras without distortion, with the dtype and device of `projection`.
        """
        projection = as_geometry_tensor(projection)
        if projection.ndim not in (3, 4) or projection.shape[-2:] != (3, 4):
            shape = tuple(projection.shape)
            raise ValueError(f"projection must have shape (V, 3, 4) or (B, V, 3, 4), got {shape}")
        K, R, t = decompose_projection(projection, negative_determinant)
        return cls(K.to(projection.dtype), R, t, image_size)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with the given fields replaced. Every other field is kept.

        Args:
            fields: any of the constructor's arguments. A tensor `K` sets the dtype and device, as
                in the constructor. Otherwise both are kept.
        """
        current = {name: getattr(self, name) for name in self._tensors}
        if unknown := [name for name in fields if name not in current]:
            raise TypeError(f"Cameras has no field {unknown[0]!r}, only {', '.join(current)}")
        if "K" in fields and not isinstance(fields["K"], Tensor):
            fields["K"] = as_geometry_tensor(fields["K"], self.K)
        cameras = self._unflatten(*self._flatten())
        cameras._set_fields(**current | fields)
        if "K" in fields:
            _check_not_transposed(cameras.K)
        if "image_size" in fields:
            _check_shared_image_size(fields["image_size"])
        return cameras

    @property
    def num_views(self) -> int:
        return self.K.shape[-3]

    @property
    def centers(self) -> Tensor:
        """(V, 3) positions of the cameras in the world."""
        return -(self.R * self.t[..., None]).sum(-2)

    def select(self, views: Sequence[int] | Tensor | slice) -> Self:
        """Return the cameras at the indices `views`, in that order."""
        index = views if isinstance(views, Tensor | slice) else list(views)
        is_batched = self.K.ndim == 4
        return map_tensors(lambda field: field[:, index] if is_batched else field[index], self)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Project world points into every view.

        Args:
            points: (..., N, 3), in the length unit of `t`.

        Returns:
            Distorted pixels (..., V, N, 2), and depths (..., V, N) in the unit of `t`.
        """
        in_camera = self.to_camera(points)
        return self.to_pixels(in_camera), in_camera[..., 2]

    def sees(self, points: Tensor) -> Tensor:
        """Test the visibility of world points in every view.

        Args:
            points: (..., N, 3), in the length unit of `t`.

        Returns:
            (..., V, N) bool: the depth is positive, the pixel is inside the image, and the point
            is within the radius at which the distortion folds back.
        """
        in_camera = self.to_camera(points)
        pixels = self.to_pixels(in_camera)
        inside = ((pixels >= 0) & (pixels < self.image_size[..., None, :])).all(-1)
        return inside & self.can_project(in_camera)

    def can_project(self, in_camera: Tensor) -> Tensor:
        """`sees` without the image's bounds, for points (..., V, N, 3) in each camera's frame."""
        in_front = in_camera[..., 2] > 0
        if self.distortion is None:
            return in_front
        radius_squared = (in_camera[..., :2] / in_camera[..., 2:]).square().sum(-1)
        max_radius_squared = compute_fold_radius_squared(self.distortion, self.fisheye)
        return in_front & (radius_squared < max_radius_squared[..., None])

    def to_camera(self, points: Tensor) -> Tensor:
        """Transform world points (..., N, 3) to each camera's frame, (..., V, N, 3)."""
        return apply_matrix(self.R, points[..., None, :, :]) + self.t[..., None, :]

    def to_pixels(self, in_camera: Tensor) -> Tensor:
        """Project points (..., V, N, 3) in each camera's frame to pixels (..., V, N, 2)."""
        normalized = in_camera[..., :2] / in_camera[..., 2:]
        if self.distortion is not None:
            normalized = distort(normalized, self.distortion, self.fisheye)
        return apply_matrix(self.K[..., :2, :2], normalized) + self.K[..., None, :2, 2]

    def normalize(self, pixels: Tensor) -> Tensor:
        """Remove the intrinsics and the distortion from pixels.

        Args:
            pixels: (..., V, N, 2), in the distorted image.

        Returns:
            (..., V, N, 2) coordinates on the plane at depth 1.
        """
        a, b, c, d = self.K[..., None, :2, :2].flatten(-2).unbind(-1)
        u, v = (pixels - self.K[..., None, :2, 2]).unbind(-1)
        normalized = torch.stack([d * u - b * v, a * v - c * u], -1) / (a * d - b * c)[..., None]
        if self.distortion is None:
            return normalized
        return undistort(normalized, self.distortion, self.fisheye)

    def rays(self, pixels: Tensor) -> Tensor:
        """Back-project pixels to rays that start at `centers`.

        Args:
            pixels: (..., V, N, 2), in the distorted image.

        Returns:
            (..., V, N, 3) unit directions in the world.
        """
        in_camera = torch.nn.functional.pad(self.normalize(pixels), (0, 1), value=1.0)
        return torch.nn.functional.normalize(apply_matrix(self.R.mT, in_camera), dim=-1)

    def __repr__(self) -> str:
        shape = " × ".join(str(size) for size in self.K.shape[:-2])
        lens = (
            "pinhole"
            if self.distortion is None
            else "distorted"
            if self.fisheye is None
            else "fisheye"
        )
        return f"Cameras({shape} {lens}, {self.dtype}, {self.device})"

"""The graph network for any rig. It predicts the weights and priors of a ray triangulation."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pose_kernels.geometry.cameras import apply_matrix
from pose_kernels.geometry.rays import Rays
from pose_kernels.geometry.skeleton import COCO17, Skeleton
from pose_kernels.geometry.triangulation import intersect_rays
from pose_kernels.nn import GraphConv

from ..distributed import forbid_ddp_bypass
from ..network import Network, SkeletonSpec, check_body_size, encode_skeleton, resolve_skeleton
from .graph import build_skeleton_graph
from .hourglass import Hourglass
from .shape_prior import ShapePrior

_FEATURE_COUNT, _SHAPE_FEATURE_COUNT = 25, 17
# In metres at adult scale: the ray noise for which the features are scaled, and its lower bound.
_NOMINAL_RAY_STD, _MIN_RAY_STD = 0.015, 0.001
_EARLY_STAGE_WEIGHT = 0.3
_TRUNK_JOINTS = ("left_shoulder", "right_shoulder", "left_hip", "right_hip")


class RayBlock(nn.Module):
    """A residual graph block for any number and order of views.

    All other views form one category with one weight, so their term is a mean over views. It is
    computed once per person, and a view with weight 0 has exactly no effect on it.
    """

    def __init__(self, skeleton: Skeleton, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.within_view = GraphConv(build_skeleton_graph(skeleton), width, width)
        self.across_views = nn.Linear(width, width, bias=False)
        self.per_node = nn.Linear(width, width)

    def forward(self, features: Tensor, fractions: Tensor) -> Tensor:
        """`features` is (B × V, N, width). `fractions` is (B, V, 1, 1), the weights of the mean."""
        normed = self.norm(features)
        shape = (*fractions.shape[:2], *features.shape[1:])
        within = self.within_view(normed).view(shape)
        across = self.across_views((normed.view(shape) * fractions).sum(1, keepdim=True))
        return features + self.per_node((within + across).relu_().flatten(0, 1))


class _RefinementStage(nn.Module):
    """Maps ray features to a weight per ray, a prior per joint, and the shape prior's gates."""

    def __init__(self, skeleton: Skeleton, widths: Sequence[int], shape_prior: bool) -> None:
        super().__init__()
        feature_count = _FEATURE_COUNT + shape_prior * _SHAPE_FEATURE_COUNT
        self.embed = nn.Linear(feature_count, widths[0], bias=False)
        self.joint_code = nn.Parameter(0.2 * torch.randn(len(skeleton), widths[0]))
        self.hourglass = Hourglass(skeleton, 1, widths, RayBlock, lambda _, a, b: nn.Linear(a, b))
        # Initial weights: high for the joint's ray, near 0 for the mirror ray, low for the prior.
        bias = [0.0, -5.0, -3.0, 0.0, 0.0, 0.0] + shape_prior * [0.0, 0.0]
        self.head = nn.Linear(widths[0], len(bias))
        nn.init.zeros_(self.head.weight)
        with torch.no_grad():
            self.head.bias.copy_(torch.tensor(bias))

    def forward(self, features: Tensor, state: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
        state = state + self.embed(features) + self.joint_code
        state = self.hourglass(state.flatten(0, 1), fractions).view_as(state)
        return self.head(state).to(features.dtype), state


class RayGCN(Network, name="hourglass-gcn"):
    """Maps one subject's rays from any cameras to its joints, in metres with z up.

    Each stage takes the ray residuals of the current pose, in the body's frame, and triangulates
    again with predicted weights and priors. The result is equivariant to translations and to
    rotations about the vertical, and invariant to the order of the views.

    Args:
        widths: the feature counts per joint, per body part and per body.
        stages: the number of refinement stages.
        skeleton: a `Skeleton`, the name of a known one, or a mapping of its fields.
        body_size: the subjects' size relative to an adult's: about 0.1 for a hand.
        shape_prior: whether all joints are solved together under a `ShapePrior`, which
            `fit_shape_prior` fits. The result is then equivariant to every rotation. By default,
            for every skeleton but COCO's. Without it, the skeleton needs shoulders and hips.
    """

    constant_names = ("mirror",)

    def __init__(
        self,
        widths: Sequence[int] = (64, 96, 128),
        stages: int = 2,
        *,
        skeleton: SkeletonSpec = COCO17,
        body_size: float = 1.0,
        shape_prior: bool | None = None,
    ) -> None:
        skeleton = resolve_skeleton(skeleton)
        shape_prior = skeleton != COCO17 if shape_prior is None else shape_prior
        check_body_size(body_size)
        super().__init__(
            widths=list(widths),
            stages=stages,
            skeleton=encode_skeleton(skeleton),
            body_size=body_size,
            shape_prior=shape_prior,
        )
        self.skeleton, self.body_size = skeleton, body_size
        self.stages = nn.ModuleList(
            _RefinementStage(skeleton, widths, shape_prior) for _ in range(stages)
        )
        self.shape_prior = ShapePrior(skeleton, _NOMINAL_RAY_STD) if shape_prior else None
        self.trunk_joints = [] if shape_prior else skeleton.get_indices(_TRUNK_JOINTS)
        self.mirror = torch.tensor(skeleton.mirror_indices)

    def fit_shape_prior(self, poses: Tensor, ray_std: float) -> None:
        """Fit the shape prior, before training.

        Args:
            poses: (N, J, 3) finite poses in metres, with any position and orientation.
            ray_std: the standard deviation of the keypoints' error per axis, in metres at the
                subject's depth.
        """
        if self.shape_prior is None:
            raise ValueError("the network was built with shape_prior=False")
        if poses.shape[1:] != (len(self.skeleton), 3) or not (
            len(poses) and poses.isfinite().all()
        ):
            raise ValueError(
                f"poses must be finite and (N, {len(self.skeleton)}, 3), got {tuple(poses.shape)}"
            )
        self.shape_prior.fit(poses / self.body_size, max(ray_std / self.body_size, _MIN_RAY_STD))

    def forward(self, rays: Rays, *, all_stages: bool = False) -> Tensor:
        """Return (B, J, 3) poses in metres, or with `all_stages`, (stages, B, J, 3)."""
        estimates = self.estimate_stages(rays)
        return torch.stack(estimates) if all_stages else estimates[-1]

    def losses(self, estimates: Tensor, truth: Tensor) -> dict[str, Tensor]:
        """Compute the mean distance over the labeled joints.

        Args:
            estimates: (stages, B, J, 3), or (B, J, 3) of the last stage, in metres.
            truth: (B, J, 3) in metres, NaN where there is no label.

        Returns:
            The scalars "error_mm" of the last stage, and "loss" of all stages at adult scale.
        """
        is_labeled = truth.isfinite().all(-1)
        distances = (estimates - truth.where(is_labeled[..., None], 0)).norm(dim=-1) * is_labeled
        *earlier, final = distances.sum((-2, -1)).view(-1) / is_labeled.sum().clamp_min(1)
        loss = (final + _EARLY_STAGE_WEIGHT * sum(earlier)) / self.body_size
        return {"loss": loss, "error_mm": 1000 * final}

    @forbid_ddp_bypass
    def estimate_stages(self, rays: Rays) -> list[Tensor]:
        """Return the (B, J, 3) poses after each stage."""
        if (joint_count := rays.confidence.shape[-1]) != len(self.skeleton):
            raise ValueError(f"rays must have {len(self.skeleton)} joints, got {joint_count}")
        rays = rays._replace(origins=rays.origins / self.body_size)
        # Detectors confuse left and right, so each joint may also use its mirror joint's ray.
        paired = rays.concat_views(rays.reorder_joints(self.mirror))
        present = (rays.confidence.amax(2) > 0).to(rays.confidence.dtype)[..., None, None]
        fractions = present / present.sum(1, keepdim=True).clamp_min(1)
        # Only joints with a second ray determine the body's frame.
        support = rays.confidence.sum(1) - rays.confidence.amax(1) + 1e-3
        shape_prior = self.shape_prior
        noise = 1.0 if shape_prior is None else shape_prior.ray_std / _NOMINAL_RAY_STD
        # The shape prior's matrix products need float32.
        keep_precision = partial(torch.autocast, rays.origins.device.type, enabled=False)

        poses, state, estimates = rays.triangulate(iterations=3), fractions.new_zeros(()), []
        for stage in self.stages:
            poses = poses.detach()
            if shape_prior is None:
                to_body, extra = _compute_body_rotation(poses, self.trunk_joints), []
            else:
                with keep_precision():
                    residuals = shape_prior.compute_residuals(poses, support)
                    corrections = _encode_vectors(
                        shape_prior.compute_corrections(residuals) / noise
                    )
                to_body = residuals.to_body
                extra = [corrections.flatten(2)[:, None], 10 * residuals.deviation[:, None]]
            features = _compute_ray_features(poses, to_body, paired, noise, extra)
            output, state = stage(features, state, fractions)
            weights = torch.cat(output[..., :2].sigmoid().unbind(-1), 1) * paired.confidence
            joint = (output[..., 2:] * fractions).sum(1)
            step, prior_weight = (
                0.1 * noise * joint[..., 1:4],
                functional.softplus(joint[..., 0]) + 1e-3,
            )
            if shape_prior is None:
                prior = poses + apply_matrix(to_body.mT, step)
                poses = intersect_rays(
                    paired.origins, paired.directions, weights, prior, prior_weight
                )
            else:
                weighted, logits = paired._replace(confidence=weights), joint[..., 4:]
                with keep_precision():
                    poses = shape_prior.solve_step(
                        residuals, weighted, poses, step, prior_weight, logits
                    )
            estimates.append(self.body_size * poses)
        return estimates


def _compute_body_rotation(poses: Tensor, trunk_joints: Sequence[int]) -> Tensor:
    """Return (B, 3, 3) rotations about the vertical that map each body's left to +x."""
    left_shoulder, right_shoulder, left_hip, right_hip = (poses[:, joint] for joint in trunk_joints)
    across = left_shoulder + left_hip - right_shoulder - right_hip
    angle = torch.atan2(across[:, 1], across[:, 0])
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return torch.stack([cos, sin, zero, -sin, cos, zero, zero, zero, zero + 1], -1).view(-1, 3, 3)


def _compute_ray_features(
    poses: Tensor, to_body: Tensor, paired: Rays, noise: Tensor | float, extra: list[Tensor]
) -> Tensor:
    """Return (B, V, J, C) features of about unit scale; those of absent rays are 0.

    `paired` has the V views, followed by the same views with left and right swapped. `noise` is
    relative to `_NOMINAL_RAY_STD`. The (B, 1, J, C) `extra` features are shared by the views.
    """
    views = paired.confidence.shape[1] // 2
    confidence = paired.confidence[..., None]
    has_ray = (confidence > 0).to(confidence.dtype)
    vectors = (
        3 * (poses - poses.mean(1, keepdim=True))[:, None],
        functional.normalize(poses[:, None] - paired.origins[:, :views], dim=-1),
        paired.compute_offsets(poses) * has_ray,
    )
    rotated = apply_matrix(to_body[:, None], torch.cat(vectors, 1))
    joints, from_camera, residual = rotated.split_with_sizes([1, views, 2 * views], 1)
    per_ray = torch.cat([_encode_vectors(residual / noise), 2 * confidence, has_ray], -1)
    uncertainty = 2 / (1 + confidence[:, :views].sum(1, keepdim=True))
    shared = (
        feature.expand(-1, views, -1, -1) for feature in (joints, from_camera, uncertainty, *extra)
    )
    return torch.cat([*shared, *per_ray.chunk(2, 1)], -1)


def _encode_vectors(vectors: Tensor) -> Tensor:
    """Map (..., 3) residuals in metres to (..., 7). Two saturation scales resolve any length."""
    length = vectors.norm(dim=-1, keepdim=True)
    fine, coarse = 2 * vectors / (length + 0.03), 4 * vectors / (length + 0.5)
    return torch.cat([fine, coarse, (length / 0.02).log1p()], -1)

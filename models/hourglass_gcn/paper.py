"""The paper's network, which lifts 2D poses from fixed cameras to 3D in each view."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from pose_kernels.geometry import Cameras
from pose_kernels.geometry.cameras import apply_matrix
from pose_kernels.geometry.rays import Rays, is_locatable
from pose_kernels.geometry.skeleton import HUMAN36M, Skeleton
from pose_kernels.nn.linear import NodeLinear

from ..distributed import forbid_ddp_bypass
from ..network import Network, SkeletonSpec, check_body_size, encode_skeleton, resolve_skeleton
from .block import PoseEmbedding, ResidualGraphBlock
from .graph import EDGES, WHOLE_BODY, Diversity, build_skeleton_graph
from .hourglass import Hourglass
from .ray_gcn import RayGCN

Structure = Literal["hourglass", "resgcn", "msgcn"]
_SYMMETRY_WEIGHT = 0.01
_CENTERING_FRACTION = 0.8
_MIN_DEPTH_COSINE = 0.2


class HourglassGCN(Network, name="hourglass-gcn-paper"):
    """Maps (B, V, J, 2) poses to (B, V, J, 3). It learns one rig; `RayGCN` serves any rig.

    The defaults are the paper's, and the other values are its ablations.

    Args:
        skeleton: a `Skeleton`, the name of a known one, or a mapping of its fields.
        views: the number of cameras.
        widths: the feature counts per joint, per body part and per body.
        dropout: the dropout probability after each graph convolution.
        edges: the edge types, among "skeleton", "symmetry" and "view".
        diversity: one weight for all neighbors ("shared"), per edge type ("edge"), per neighbor
            category ("category"), or per category and node ("node").
        blocks: the number of RGC modules, half in the encoder and half in the decoder.
        structure: "resgcn" has no pooling, and "msgcn" has no modules in the decoder.
        skips: whether skip connections join the encoder and the decoder at each scale.
        per_node: whether each module ends with the per-node layer.
        body_size: the subjects' size relative to an adult's, which scales the output.
    """

    stored_dtype = torch.float32
    is_rig_specific = True
    constant_names = ("paired_bones",)

    def __init__(
        self,
        skeleton: SkeletonSpec = HUMAN36M,
        views: int = 4,
        widths: Sequence[int] = (128, 256, 512),
        dropout: float = 0.1,
        *,
        edges: Sequence[str] = EDGES,
        diversity: Diversity = "node",
        blocks: int = 6,
        structure: Structure = "hourglass",
        skips: bool = True,
        per_node: bool = True,
        body_size: float = 1.0,
    ) -> None:
        skeleton = resolve_skeleton(skeleton)
        _check_choices("edges", edges, EDGES)
        _check_choices("diversity", [diversity], get_args(Diversity))
        _check_choices("structure", [structure], get_args(Structure))
        if views < 1:
            raise ValueError(f"views must be at least 1, got {views}")
        if len(widths) != 3 or min(widths) < 1:
            raise ValueError(f"widths must be three positive numbers, got {widths}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), got {dropout}")
        if blocks < 2 or blocks % 2:
            raise ValueError(f"blocks must be even and positive, got {blocks}")
        check_body_size(body_size)
        super().__init__(
            skeleton=encode_skeleton(skeleton),
            views=views,
            widths=list(widths),
            dropout=dropout,
            edges=list(edges),
            diversity=diversity,
            blocks=blocks,
            structure=structure,
            skips=skips,
            per_node=per_node,
            body_size=body_size,
        )
        self.skeleton, self.views, self.body_size = skeleton, views, body_size
        make_graph = partial(build_skeleton_graph, views=views, edges=edges, diversity=diversity)
        node_weight = diversity == "node"

        def make_stack(nodes: Skeleton, width: int, count: int) -> nn.Module:
            modules = [
                ResidualGraphBlock(make_graph(nodes), width, dropout, node_weight, per_node)
                for _ in range(count)
            ]
            return modules[0] if count == 1 else nn.Sequential(*modules)

        def make_stage(nodes: Skeleton, width: int) -> nn.Module:
            """Build one scale's modules. They are assigned round-robin, finest scale first."""
            scale = 0 if nodes is skeleton else 2 if nodes is WHOLE_BODY else 1
            return make_stack(nodes, width, len(range(scale, blocks // 2, 3)))

        self.embed = PoseEmbedding(make_graph(skeleton), widths[0], node_weight)
        if structure == "resgcn":
            self.hourglass = make_stack(skeleton, widths[0], blocks)
        else:
            decoder = nn.Identity if structure == "msgcn" else make_stage
            factories = make_stage, NodeLinear, decoder
            self.hourglass = Hourglass(skeleton, views, widths, *factories, skips)
        self.head = NodeLinear(views * len(skeleton), widths[0], 3)
        nn.init.normal_(self.head.weight, std=0.05 / widths[0] ** 0.5)
        nn.init.zeros_(self.head.bias)
        self.paired_bones = _find_paired_bones(skeleton)

    @classmethod
    def pretrained(cls) -> RayGCN:  # type: ignore[override]
        """Return the shipped `RayGCN`, which maps `Rays` to poses in world coordinates.

        Weights of this class fit only the rig that they were trained on, so none are shipped.
        """
        return RayGCN.pretrained()

    def forward(self, poses: Tensor, cameras: Cameras | None = None) -> Tensor:
        """Lift 2D poses to 3D.

        Args:
            poses: (B, V, J, 2), NaN where a keypoint is missing.
            cameras: if given, `poses` are pixels, and `preprocess_keypoints` is applied as in
                training. Otherwise a missing keypoint counts as 0.

        Returns:
            (B, V, J, 3). With `cameras`: root-relative, in metres along each camera's axes.
        """
        nodes = views, joints = self.views, len(self.skeleton)
        if (shape := poses.shape)[1:] != (*nodes, 2):
            raise ValueError(f"poses must have shape (B, {views}, {joints}, 2), got {tuple(shape)}")
        if cameras is not None:
            poses = preprocess_keypoints(normalize_pixels(poses, cameras), cameras, self.body_size)
            poses = poses.to(self.head.weight.dtype)
        features = self.hourglass(self.embed(poses.flatten(1, 2).nan_to_num(0, 0, 0)))
        estimate = torch.unflatten(self.head(features), 1, nodes)
        if self.body_size != 1:
            estimate = self.body_size * estimate
        return estimate if cameras is None else make_root_relative(estimate, self.skeleton)

    @forbid_ddp_bypass
    def lift(self, pixels: Tensor, cameras: Cameras) -> Tensor:
        """Equivalent to `self(pixels, cameras)`."""
        return self(pixels, cameras)

    def losses(self, estimate: Tensor, truth: Tensor) -> dict[str, Tensor]:
        """Compute the paper's Eq. 4 to 6 from `estimate` and `truth`, both (B, V, J, 3).

        A joint that is NaN in `truth` has no pose loss.

        Returns:
            The scalars "pose", "symmetry" and their weighted sum "loss". Each is summed over views
            and joints or bones, and averaged over the batch.
        """
        estimate = estimate.to(truth.dtype)
        is_labeled = truth.isfinite().all(-1, keepdim=True)
        pose = (estimate - truth).where(is_labeled, 0).square().sum() / len(truth)
        # On a GPU the backward pass of indexing sorts the indices, and index_select's does not.
        ends = estimate.index_select(2, self.paired_bones.flatten())
        inner, outer = ends.unflatten(2, self.paired_bones.shape).unbind(-2)
        left, right = (outer - inner).norm(dim=-1).unbind(-1)
        symmetry = (left - right).square().sum() / len(truth)
        return {"loss": pose + _SYMMETRY_WEIGHT * symmetry, "pose": pose, "symmetry": symmetry}


def normalize_pixels(pixels: Tensor, cameras: Cameras) -> Tensor:
    """Apply `cameras.normalize` to (B, V, J, 2) `pixels`. A NaN does not reach any gradient."""
    is_present = pixels.isfinite().all(-1, keepdim=True)
    normalized = cameras.normalize(pixels.where(is_present, cameras.K[..., None, :2, 2]))
    return normalized.where(is_present, torch.nan)


def preprocess_keypoints(normalized: Tensor, cameras: Cameras, body_size: float = 1.0) -> Tensor:
    """Fill in the missing keypoints, and apply `shift_toward_optical_axis`.

    A missing keypoint becomes the projection of the joint that the other views triangulate. If too
    few joints have two views, it becomes the mean of its view's keypoints.

    Args:
        normalized: (B, V, J, 2) coordinates at depth 1, NaN where missing.
        cameras: V or B × V cameras, in metres.
        body_size: the subjects' size relative to an adult's.

    Returns:
        The network's finite (B, V, J, 2) input.
    """
    is_present = normalized.isfinite().all(-1, keepdim=True)
    known, confidence = (
        normalized.detach().where(is_present, 0),
        is_present[..., 0].to(normalized.dtype),
    )
    in_camera = nn.functional.normalize(nn.functional.pad(known, (0, 1), value=1.0), dim=-1)
    origins = cameras.centers[..., None, :] / body_size
    poses = Rays(origins, apply_matrix(cameras.R.mT, in_camera), confidence).triangulate(
        iterations=3
    )
    projected = cameras.to_camera(body_size * poses).detach()
    # A joint near the camera's plane has no usable projection.
    is_usable = projected[..., 2:] > _MIN_DEPTH_COSINE * projected.norm(dim=-1, keepdim=True)
    is_usable = is_usable & is_locatable(confidence)[:, None, None, None]
    means = known.sum(-2, keepdim=True) / is_present.sum(-2, keepdim=True).clamp_min(1)
    fill = (projected[..., :2] / projected[..., 2:]).where(is_usable, means)
    return shift_toward_optical_axis(normalized.where(is_present, fill))


def shift_toward_optical_axis(poses: Tensor) -> Tensor:
    """Subtract `_CENTERING_FRACTION` of the mean from (..., J, 2) normalized image coordinates.

    The map is invertible, and keeps the image position from dominating the input's variance.
    """
    return poses - _CENTERING_FRACTION * poses.mean(-2, keepdim=True)


def make_root_relative(poses: Tensor, skeleton: Skeleton) -> Tensor:
    """Subtract the root from (..., J, 3) `poses`: the pelvis, else the mid-hip, else joint 0."""
    choices = (["pelvis"], ["left_hip", "right_hip"], skeleton.joint_names[:1])
    root = next(names for names in choices if set(names) <= set(skeleton.joint_names))
    # Indexing by a list would copy it to the device, which synchronizes a GPU.
    joints = torch.stack([poses[..., index, :] for index in skeleton.get_indices(root)], -2)
    return poses - joints.mean(-2, keepdim=True)


def _find_paired_bones(skeleton: Skeleton) -> Tensor:
    """Return the joint indices of each bone and its mirror image: (pairs, 2 sides, 2 ends)."""
    mirror, bones = skeleton.mirror_indices, skeleton.bones
    candidates = (((start, end), (mirror[start], mirror[end])) for start, end in bones)
    pairs = [(bone, image) for bone, image in candidates if bone < image and image in bones]
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2, 2)


def _check_choices(name: str, values: Sequence[str], allowed: Sequence[str]) -> None:
    if isinstance(values, str):
        raise ValueError(f"{name} must be a list of names, got {values!r}")
    if unknown := [value for value in values if value not in allowed]:
        raise ValueError(f"{name} must be among {', '.join(allowed)}, got {unknown[0]!r}")

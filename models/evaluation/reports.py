"""The metrics of each benchmark, by its protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pose_kernels.geometry.skeleton import Skeleton, convert_poses

from . import joint_metrics as metrics
from .joint_metrics import align, compute_errors, is_present, match_nearest
from .pcp import average_actors, score_pcp, supports_pcp, to_campus_joints
from .precision import score_ap
from .predictions import Prediction
from .thresholds import Thresholds

# MPI-INF-3DHP's official script excludes these joints from PCK and AUC.
_NOT_IN_3DHP_PCK = ("pelvis", "spine", "upper_neck")


@dataclass
class MetricReport:
    """Metric values by name, in millimetres and percent, and their formatted lines."""

    values: dict[str, Any] = field(default_factory=dict)
    lines: list[tuple[str, str]] = field(default_factory=list)

    def add_line(self, label: str, text: str, **values: Any) -> None:
        """Record `values`, and a line from the format string `text`."""
        self.values |= values
        self.lines.append((label, text.format(**values)))

    def add_table(self, label: str, name: str, table: dict[Any, float]) -> None:
        self.values[name] = table
        self.lines.append((label, ", ".join(f"{k}: {v:.1f}" for k, v in table.items())))

    def __str__(self) -> str:
        return "\n".join(f"{label:<17} {text}" for label, text in self.lines)


def make_panoptic_report(predictions: Sequence[Prediction], thresholds: Thresholds) -> MetricReport:
    report = MetricReport()
    pairs = _pair_poses(predictions, report, derive=True)
    precision = _add_precision(report, thresholds, pairs)
    report.add_line("MPJPE", "{mpjpe:.1f} mm, of those found", mpjpe=1000 * precision)
    _add_pck(report, thresholds, compute_errors(pairs.matched, pairs.truth))
    _add_person_counts(report, pairs)
    return report


def make_human36m_report(predictions: Sequence[Prediction], thresholds: Thresholds) -> MetricReport:
    """The published MPJPE is the mean over actions of each action's mean over frames."""
    report = MetricReport()
    pairs = _pair_poses(predictions, report)
    actions = _label_frames(predictions, lambda name: name.partition("/")[2].split(" ")[0])
    errors, aligned = _compute_relative_errors(pairs)
    per_action = _compute_group_mpjpe(actions, errors)
    report.add_line(
        "MPJPE",
        "{mpjpe:.1f} mm from the pelvis, the mean over actions; {mpjpe_of_frames:.1f} over frames",
        mpjpe=float(np.mean([*per_action.values()])),
        mpjpe_of_frames=_compute_mpjpe(errors),
    )
    _add_p_mpjpe(report, float(np.mean([*_compute_group_mpjpe(actions, aligned).values()])))
    _add_pck(report, thresholds, errors)
    report.add_table("MPJPE by action", "mpjpe_by_action", per_action)
    _add_missing_joints(report, errors)
    return report


def make_mpi_inf_3dhp_report(
    predictions: Sequence[Prediction], thresholds: Thresholds
) -> MetricReport:
    report = MetricReport()
    pairs = _pair_poses(predictions, report)
    errors, aligned = _compute_relative_errors(pairs)
    _add_pck(
        report, thresholds, errors[..., [name not in _NOT_IN_3DHP_PCK for name in pairs.joints]]
    )
    report.add_line("MPJPE", "{mpjpe:.1f} mm from the pelvis", mpjpe=_compute_mpjpe(errors))
    _add_p_mpjpe(report, _compute_mpjpe(aligned))
    per_take = _compute_group_mpjpe(_label_frames(predictions, str), errors)
    report.add_table("MPJPE by take", "mpjpe_by_take", per_take)
    _add_missing_joints(report, errors)
    return report


def make_general_report(predictions: Sequence[Prediction], thresholds: Thresholds) -> MetricReport:
    """Report every metric that custom labels, in any skeleton, support."""
    report = MetricReport()
    pairs = _pair_poses(predictions, report)
    matched, truth = pairs.matched, pairs.truth
    errors, found = compute_errors(matched, truth), pairs.distances < thresholds.match / 1000
    report.add_line("MPJPE", "{mpjpe:.1f} mm, of those found", mpjpe=_compute_mpjpe(errors[found]))
    _add_p_mpjpe(report, _compute_mpjpe(compute_errors(align(matched, truth), truth)[found]))
    _add_pck(report, thresholds, errors)
    if supports_pcp(skeleton := Skeleton("shared", pairs.joints)):
        # A slot may hold different people over time, so all labels count as one actor's.
        flattened = (poses.reshape(-1, 1, len(skeleton), 3) for poses in (matched, truth))
        estimated_ends, true_ends = (to_campus_joints(poses, skeleton) for poses in flattened)
        report.add_line("PCP3D", "{pcp:.1f}", pcp=score_pcp(estimated_ends, true_ends).mean_pcp)
    _add_precision(report, thresholds, pairs)
    _add_missing_joints(report, errors[found])
    _add_person_counts(report, pairs)
    return report


def make_pcp_report(
    predictions: Sequence[Prediction],
    thresholds: Thresholds,
    convert: Callable[[NDArray, Skeleton], NDArray],
) -> MetricReport:
    """Report on Shelf or Campus. `convert` derives their 14 joints from the predicted ones."""
    (prediction,) = predictions
    score = score_pcp(
        convert(prediction.poses, prediction.skeleton), prediction.take.poses, thresholds
    )
    report = MetricReport()
    actors = " / ".join(f"{pcp:.1f}" for pcp in score.pcp)
    text = f"{{pcp:.1f}} (mean of the first three actors; each actor: {actors})"
    report.add_line("PCP3D", text, pcp=score.mean_pcp, pcp_by_actor=score.pcp.tolist())
    text = "{mpjpe:.1f} mm ({found} of {labelled} labelled poses found within "
    text += f"{thresholds.match / 1000:g} m)"
    counts = {"found": score.found, "labelled": score.labelled}
    report.add_line("limb-joint error", text, mpjpe=1000 * score.limb_error, **counts)
    report.add_line("people per frame", "{people:.2f}", people=score.people_per_frame)
    parts = {name: average_actors(values) for name, values in score.parts.items()}
    report.add_table("PCP3D by part", "pcp_by_part", parts)
    text = f"{{pck:.1f}} of the limb joints within {thresholds.pck:g} mm"
    report.add_line("PCK", text, pck=score.limb_pck)
    report.add_line("AUC", "{auc:.1f}", auc=score.limb_auc)
    return report


class _PairedPoses(NamedTuple):
    """The frames of all takes, restricted to the joints of both predictions and labels."""

    predicted: NDArray  # (F, P, J, 3)
    scores: NDArray  # (F, P)
    truth: NDArray  # (F, T, J, 3)
    joints: tuple[str, ...]
    matched: NDArray  # (F, T, J, 3), the prediction that is nearest to each label
    distances: NDArray  # (F, T), its mean joint error


def _pair_poses(
    predictions: Sequence[Prediction], report: MetricReport, derive: bool = False
) -> _PairedPoses:
    """Of the joints that the predictions lack, derive only the pelvis, unless `derive` is set.

    Panoptic's neck is the midpoint of the shoulders, but Human3.6M's thorax and spine are not.
    """
    label_skeleton = predictions[0].take.skeleton
    joints = label_skeleton.joint_names
    for skeleton in {prediction.skeleton for prediction in predictions}:
        probe = convert_poses(np.zeros((len(skeleton), 3)), skeleton, Skeleton("shared", joints))
        derivable = compress(joints, np.isfinite(probe[:, 0]))
        joints = tuple(n for n in derivable if derive or n in (*skeleton.joint_names, "pelvis"))
    if not joints:
        raise ValueError(f"no joint name matches any of {', '.join(label_skeleton.joint_names)}")
    if missing := [name for name in label_skeleton.joint_names if name not in joints]:
        count = f"only {len(joints)} of the labels' {len(label_skeleton)} are scored"
        report.add_line("joints", count + ", not {left_out}", left_out=", ".join(missing))
    shared = Skeleton("shared", joints)
    predicted = _join_takes([convert_poses(p.poses, p.skeleton, shared) for p in predictions])
    truth = _join_takes([convert_poses(p.take.poses, label_skeleton, shared) for p in predictions])
    scores = _join_takes([p.scores for p in predictions])
    return _PairedPoses(predicted, scores, truth, joints, *match_nearest(predicted, truth))


def _join_takes(arrays: list[NDArray]) -> NDArray:
    """Concatenate (F, P, ...) `arrays` along F, padding P with NaN."""
    slots = max(array.shape[1] for array in arrays)
    widths = ([(0, 0), (0, slots - a.shape[1])] + [(0, 0)] * (a.ndim - 2) for a in arrays)
    return np.concatenate([*map(partial(np.pad, constant_values=np.nan), arrays, widths)])


def _label_frames(predictions: Sequence[Prediction], group: Callable[[str], str]) -> NDArray:
    lengths = [len(prediction.poses) for prediction in predictions]
    return np.repeat([group(prediction.take.name) for prediction in predictions], lengths)


def _compute_relative_errors(pairs: _PairedPoses) -> tuple[NDArray, NDArray]:
    """Return each label's pelvis-relative errors, and its errors after Procrustes alignment."""
    if "pelvis" not in pairs.joints:
        raise ValueError("the shared joints include neither a pelvis nor both hips")
    relative = compute_errors(pairs.matched, pairs.truth, pairs.joints.index("pelvis"))
    return relative, compute_errors(align(pairs.matched, pairs.truth), pairs.truth)


def _compute_mpjpe(errors: NDArray) -> float:
    """Return the mean of the finite `errors`, in millimetres."""
    return 1000 * float(metrics.masked_mean(errors, np.isfinite(errors)))


def _compute_group_mpjpe(groups: NDArray, errors: NDArray) -> dict[str, float]:
    return {str(group): _compute_mpjpe(errors[groups == group]) for group in np.unique(groups)}


def _add_p_mpjpe(report: MetricReport, error: float) -> None:
    report.add_line("P-MPJPE", "{p_mpjpe:.1f} mm after Procrustes alignment", p_mpjpe=error)


def _add_pck(report: MetricReport, thresholds: Thresholds, errors: NDArray) -> None:
    text, distance = f"{{pck:.1f}} within {thresholds.pck:g} mm", thresholds.pck / 1000
    report.add_line("PCK", text, pck=metrics.compute_pck(errors, distance))
    report.add_line("AUC", "{auc:.1f}", auc=metrics.compute_auc(errors, distance))


def _add_missing_joints(report: MetricReport, errors: NDArray) -> None:
    if missing := int(np.isinf(errors).sum()):
        text = "{missing_joints} joints: counted as wrong in PCK and AUC, excluded from MPJPE"
        report.add_line("not predicted", text, missing_joints=missing)


def _add_precision(report: MetricReport, thresholds: Thresholds, pairs: _PairedPoses) -> float:
    """Add AP and recall, and return the MPJPE of the true positives in metres."""
    precision = score_ap(pairs.predicted, pairs.scores, pairs.truth, thresholds)
    report.add_table("AP, by mm", "ap", precision.ap)
    report.add_table("recall, by mm", "recall", precision.recall)
    return precision.mpjpe


def _add_person_counts(report: MetricReport, pairs: _PairedPoses) -> None:
    people, labeled = (float(is_present(p).sum(1).mean()) for p in (pairs.predicted, pairs.truth))
    text = "{people:.2f}, and {labelled_people:.2f} in the labels"
    report.add_line("people per frame", text, people=people, labelled_people=labeled)

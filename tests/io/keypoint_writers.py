"""Writes (F, V, N, J, 3) keypoints, with zeros for missing joints, as the pose tools do."""

import csv
import json
import pickle

import numpy as np
import pytest


def mark_missing(points):
    return np.where(points[..., 2:] > 0, points, np.nan).astype(float)


def write_views(directory, writer, cameras, points, joint_names, **options):
    directory.mkdir(exist_ok=True)
    for view, camera in enumerate(cameras):
        writer(directory, camera, points[:, view], joint_names, **options)
    return directory


def write_easymocap(directory, camera, points, joint_names):
    (directory / camera).mkdir(exist_ok=True)
    for frame, people in enumerate(points):
        annots = [{"personID": 0, "keypoints": x.tolist()} for x in people if x.any()]
        document = {"filename": f"images/{camera}/{frame:06}.jpg", "annots": annots}
        (directory / camera / f"{frame:06}.json").write_text(json.dumps(document))


def write_ultralytics(directory, camera, points, joint_names, size, column_count=3, trailing=()):
    for frame, people in enumerate(points / [*size, 1], 1):
        lines = []
        for person in filter(np.any, people):
            seen = person[person[:, 2] > 0, :2]
            box = [*(seen.min(0) + seen.max(0)) / 2, *np.ptp(seen, axis=0)]
            values = [0, *box, *person[:, :column_count].ravel(), *trailing]
            lines.append(" ".join(f"{value:.8g}" for value in values) + "\n")
        if lines:
            (directory / f"{camera}_{frame}.txt").write_text("".join(lines))


def write_sleap_csv(directory, camera, points, joint_names):
    names = [f"{name}.{part}" for name in joint_names for part in ("x", "y", "score")]
    rows = [["track", "frame_idx", "instance.score", *names]]
    for frame, people in enumerate(points):
        for track, person in enumerate(people):
            if person.any():
                cells = ["" if np.isnan(x) else x for x in mark_missing(person).ravel().tolist()]
                rows.append([f"track_{track}", frame, 0.9, *cells])
    with (directory / f"{camera}.analysis.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def create_hdf5(path):
    return pytest.importorskip("h5py").File(path, "w")


def write_sleap_hdf5(
    directory, camera, points, joint_names, axes="track xy node frame", dims=False
):
    order = [["frame", "track", "node", "xy"].index(axis) for axis in axes.split()]
    with create_hdf5(directory / f"{camera}.analysis.h5") as file:
        file["tracks"] = mark_missing(points)[..., :2].transpose(order)
        file["point_scores"] = points[..., 2].transpose([axis for axis in order if axis < 3])
        file["track_occupancy"] = points.any((2, 3)).astype(np.uint8)
        file["node_names"] = np.char.encode(joint_names)
        if dims:
            file["tracks"].attrs["dims"] = json.dumps(axes.split())


def write_deeplabcut_hdf5(directory, camera, points, joint_names, layout, index=None):
    columns = [
        ("DLC_resnet50", f"individual{person}", name, coordinate)
        for person in range(points.shape[1])
        for name in joint_names
        for coordinate in ("x", "y", "likelihood")
    ]
    values = mark_missing(points).reshape(len(points), -1)
    index = np.arange(len(points)) if index is None else np.asarray(index)
    with create_hdf5(directory / f"{camera}DLC_resnet50_testMay5shuffle1_1000.h5") as file:
        group = file.create_group("df_with_missing")
        if layout == "table":
            group.attrs["pandas_type"] = np.bytes_("frame_table")
            fields = [("index", index.dtype), ("values_block_0", float, (len(columns),))]
            group["table"] = np.array(list(zip(index, values, strict=True)), fields)
            group["table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(columns, 0))
            return
        group.attrs.update(pandas_type=np.bytes_("frame"), nblocks=1, block0_items_nlevels=4)
        group["axis1"], group["block0_values"] = index, values
        for level, labels in enumerate(zip(*columns, strict=True)):
            names, codes = np.unique(labels, return_inverse=True)
            group[f"block0_items_level{level}"] = np.char.encode(names)
            group[f"block0_items_label{level}"] = codes

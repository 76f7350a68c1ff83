"""Writes a rig in every calibration format, and keypoints in every keypoint format.

Values are written without conversion to the format's customary unit. OpenCV generates the
rotation vectors and the YAML, so that the readers are tested against an independent implementation.
"""

import csv
import json
import pickle
from functools import partial

import cv2
import numpy as np


def write_calibration(directory, format, names, cameras):
    """Return the path to read. VoxelPose's and EasyMocap's files get no image size."""
    directory.mkdir(parents=True, exist_ok=True)
    distortions = np.zeros((len(names), 5)) if cameras.distortion is None else cameras.distortion
    fields = (cameras.K, cameras.R, cameras.t, distortions, cameras.image_size)
    rig = {}
    for name, *arrays in zip(names, *fields, strict=True):
        K, R, t, distortion, size = (np.array(array.tolist()) for array in arrays)
        distortion = np.pad(distortion, (0, max(0, 5 - len(distortion))))
        rig[name] = {
            "K": K,
            "R": R,
            "t": t,
            "distortion": distortion,
            "size": size.astype(int).tolist(),
        }
        rig[name] |= {"rvec": cv2.Rodrigues(R)[0], "center": -np.linalg.inv(R) @ t}
    return _CALIBRATION_WRITERS[format](directory, rig)


def write_keypoints(directory, format, names, points, skeleton, frames=None):
    """Write (F, V, N, J, 3) `points`, with zeros for missing joints. Return the path to read."""
    directory.mkdir(parents=True, exist_ok=True)
    points = np.asarray(points)
    frames = list(range(len(points))) if frames is None else [int(frame) for frame in frames]
    if format == "npz":
        names = {"camera_names": names, "joint_names": skeleton.joint_names}
        np.savez(directory / "keypoints.npz", keypoints=points, frames=frames, **names)
        return directory / "keypoints.npz"
    videos = {
        name: {f: [p for p in people if p.any()] for f, people in zip(frames, view, strict=True)}
        for name, view in zip(names, points.swapaxes(0, 1), strict=True)
    }
    if format == "voxelpose":
        entries = {
            f"{name}_{frame}": [{"pred": person} for person in people]
            for name, video in videos.items()
            for frame, people in video.items()
        }
        (directory / "detections.pkl").write_bytes(pickle.dumps(entries))
        return directory / "detections.pkl"
    for name, video in videos.items():
        _KEYPOINT_WRITERS[format](directory, name, video, skeleton)
    return directory


def _write_text(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def _write_toml(directory, rig, dialect):
    lines = []
    for index, (name, camera) in enumerate(rig.items()):
        table = {"name": name, "size": camera["size"], "matrix": camera["K"].tolist()}
        table |= {
            "distortions": camera["distortion"].tolist(),
            "rotation": camera["rvec"].ravel().tolist(),
        }
        table |= {"translation": camera["t"].tolist()}
        if dialect == "pose2sim":
            table["fisheye"] = False
        if dialect == "freemocap":
            table |= {
                "world_orientation": camera["R"].T.tolist(),
                "world_position": list(camera["center"]),
            }
        lines += [f"[cam_{index}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items()), ""]
    return _write_text(
        directory / "calibration.toml", "\n".join([*lines, "[metadata]", "error = 0.0", ""])
    )


def write_storage(path, **entries):
    """Write with OpenCV's FileStorage. A dict becomes a map, and a list a sequence."""
    storage = cv2.FileStorage(path.suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)

    def write_node(key, value):
        if not isinstance(value, dict | list):
            return storage.write(key, value)
        is_map = isinstance(value, dict)
        storage.startWriteStruct(key, cv2.FILE_NODE_MAP if is_map else cv2.FILE_NODE_SEQ)
        for item in value.items() if is_map else (("", item) for item in value):
            write_node(*item)
        return storage.endWriteStruct()

    for entry in entries.items():
        write_node(*entry)
    return _write_text(path, storage.releaseAndGetString())


def _make_opencv_entry(camera):
    return {
        **dict(zip(("image_width", "image_height"), camera["size"], strict=True)),
        **{"camera_matrix": camera["K"], "distortion_coefficients": camera["distortion"][None]},
        **{"rvec": camera["rvec"], "tvec": camera["t"][:, None]},
    }


def _write_opencv(directory, rig):
    cameras = [{"name": name, **_make_opencv_entry(camera)} for name, camera in rig.items()]
    return write_storage(directory / "rig.yml", cameras=cameras)


def _write_opencv_directory(directory, rig):
    for name, camera in rig.items():
        write_storage(directory / "cameras" / f"{name}.yaml", **_make_opencv_entry(camera))
    return directory / "cameras"


def _write_easymocap(directory, rig):
    intri, extri = {}, {}
    for name, camera in rig.items():
        intri |= {f"K_{name}": camera["K"], f"dist_{name}": camera["distortion"][None]}
        extri |= {
            f"R_{name}": camera["rvec"],
            f"Rot_{name}": camera["R"],
            f"T_{name}": camera["t"][:, None],
        }
    write_storage(directory / "extri.yml", names=list(rig), **extri)
    return write_storage(directory / "intri.yml", names=list(rig), **intri)


def _write_panoptic(directory, rig):
    cameras = [
        {"name": name, "type": "hd", "resolution": camera["size"], "K": camera["K"].tolist()}
        | {
            "distCoef": camera["distortion"].tolist(),
            "R": camera["R"].tolist(),
            "t": camera["t"][:, None].tolist(),
        }
        for name, camera in rig.items()
    ]
    document = {"calibDataSource": "test", "cameras": cameras}
    return _write_text(directory / "calibration_panoptic.json", json.dumps(document, indent=1))


def _write_voxelpose(directory, rig):
    document = {
        name: {"R": camera["R"].tolist(), "T": camera["center"][:, None].tolist()}
        | dict(zip(("fx", "cx", "fy", "cy"), camera["K"].ravel()[[0, 2, 4, 5]], strict=True))
        | {
            "k": camera["distortion"][[0, 1, 4], None].tolist(),
            "p": camera["distortion"][2:4, None].tolist(),
        }
        for name, camera in rig.items()
    }
    return _write_text(directory / "calibration_voxelpose.json", json.dumps(document, indent=1))


def _write_qualisys(directory, rig):
    def format_tag(name, keys, values):
        pairs = zip(keys.split(), values, strict=True)
        return f"<{name} {' '.join(f'{key}={json.dumps(str(value))}' for key, value in pairs)}/>"

    lines = ["<?xml version='1.0' encoding='UTF-8'?>", "<calibration>", "<cameras>"]
    for name, camera in rig.items():
        transform = [*camera["center"], *(camera["R"] * [[1], [-1], [-1]]).ravel()]
        lines += [
            f'<camera active="1" model="Miqus Video" serial="{name}" viewrotation="0">',
            format_tag(
                "fov_video",
                "left top right bottom",
                [0, 0, camera["size"][0] - 1, camera["size"][1] - 1],
            ),
            format_tag("transform", "x y z r11 r12 r13 r21 r22 r23 r31 r32 r33", transform),
            format_tag(
                "intrinsic",
                "focalLengthU skew centerPointU focalLengthV centerPointV radialDistortion1 "
                "radialDistortion2 tangentalDistortion1 tangentalDistortion2 radialDistortion3",
                [*64 * camera["K"].ravel()[[0, 1, 2, 4, 5]], *camera["distortion"]],
            ),
            "</camera>",
        ]
    return _write_text(
        directory / "Calib.qca.txt", "\n".join([*lines, "</cameras>", "</calibration>"])
    )


def _write_openpose(directory, name, video, skeleton):
    for frame, people in video.items():
        rows = [{"person_id": [-1], "pose_keypoints_2d": p.ravel().tolist()} for p in people]
        path = directory / f"{name}_json" / f"{name}_{frame:012}_keypoints.json"
        _write_text(path, json.dumps({"version": 1.3, "people": rows}))


def _write_coco(directory, name, video, skeleton):
    results = [
        {"image_id": frame, "category_id": 1, "keypoints": person.ravel().tolist(), "score": 1.0}
        for frame, people in video.items()
        for person in people
    ]
    _write_text(directory / f"{name}.json", json.dumps(results))


def make_mmpose_instances(people):
    return [{"keypoints": p[:, :2].tolist(), "keypoint_scores": p[:, 2].tolist()} for p in people]


def _write_mmpose(directory, name, video, skeleton, demo=False):
    document = [{"frame_id": f, "instances": make_mmpose_instances(x)} for f, x in video.items()]
    if demo:
        meta_info = {"keypoint_id2name": dict(enumerate(skeleton.joint_names))}
        document = {"meta_info": meta_info, "instance_info": document}
    _write_text(directory / f"{'results_' * demo}{name}.json", json.dumps(document))


def _write_deeplabcut(directory, name, video, skeleton):
    person_count = max(1, *map(len, video.values()))
    columns = [
        ("DLC_resnet50", f"individual{person + 1}", joint, coordinate)
        for person in range(person_count)
        for joint in skeleton.joint_names
        for coordinate in ("x", "y", "likelihood")
    ]
    rows = list(zip(("scorer", "individuals", "bodyparts", "coords"), *columns, strict=True))
    if person_count == 1:
        del rows[1]
    for frame, people in video.items():
        cells = [x if joint[2] else "" for p in people for joint in p.tolist() for x in joint]
        rows.append([frame, *cells, *[""] * (len(columns) - len(cells))])
    path = directory / f"{name}DLC_resnet50_testMay5shuffle1_1000.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


_CALIBRATION_WRITERS = {
    **{name: partial(_write_toml, dialect=name) for name in ("anipose", "pose2sim", "freemocap")},
    "opencv": _write_opencv,
    "opencv-directory": _write_opencv_directory,
    "easymocap": _write_easymocap,
    "panoptic": _write_panoptic,
    "voxelpose": _write_voxelpose,
    "qualisys": _write_qualisys,
}
_KEYPOINT_WRITERS = {
    "openpose": _write_openpose,
    "coco": _write_coco,
    "mmpose": _write_mmpose,
    "mmpose-demo": partial(_write_mmpose, demo=True),
    "deeplabcut": _write_deeplabcut,
}
CALIBRATION_FORMATS = tuple(_CALIBRATION_WRITERS)
KEYPOINT_FORMATS = (*_KEYPOINT_WRITERS, "npz", "voxelpose")

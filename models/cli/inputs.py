"""The inputs that `check` and `predict` share: a calibration and its keypoints."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from pose_kernels.io import InputError, Keypoints, read_calibration, read_keypoints

from ..pipeline.networks import NetworkSet
from ..rig import RigReport, check_rig
from .arguments import add_world_arguments, parse_camera_names, parse_image_size
from .flags import insert_flags


def add_input_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--calibration", type=Path, required=True, help="a TOML, YAML, JSON or .qca.txt file")
    add("--keypoints", type=Path, required=True, help="a directory with each camera's, or one file")
    add("--views", type=parse_camera_names, metavar="A,B,...", help="the cameras; default: all")
    add("--image-size", type=parse_image_size, metavar="WxH", help="pixels; default: the file's")
    add("--skeleton", help="the keypoints' joints; default: inferred")
    add_world_arguments(parser)


def read_and_check_inputs(
    arguments: Namespace, networks: NetworkSet | None = None
) -> tuple[Keypoints, RigReport]:
    """Read the inputs, check the rig and print a summary. The caller raises the report's fault.

    The world that `networks` record replaces estimates that are impossible or ambiguous.
    """
    calibration = read_calibration(arguments.calibration, arguments.image_size)
    if len(names := calibration.names) < 2:
        raise InputError(f"{arguments.calibration}: two cameras are needed, got only {names[0]!r}")
    sizes = calibration.cameras.image_size if calibration.sized else None
    path = arguments.keypoints
    keypoints = read_keypoints(path, names, arguments.views, arguments.skeleton, sizes)
    summary = f"{len(keypoints.frames)} frames of {keypoints.skeleton.name}"
    notes = (insert_flags(note, arguments) for note in keypoints.notes)
    print(f"{summary}; camera = keypoints: {keypoints.pairing}", *notes, sep="\n", flush=True)
    cameras = calibration.cameras.select([names.index(view) for view in keypoints.views])
    recorded = networks.find_world(cameras, keypoints.views) if networks else None
    report = None
    if recorded is None or (recorded.is_human and keypoints.skeleton.is_human):
        report = check_rig(calibration, keypoints, arguments.units, arguments.up)
    if recorded and (report is None or report.fault):
        unit, up = arguments.units or recorded.unit, arguments.up or recorded.up
        report = check_rig(calibration, keypoints, unit, up)
    assert report is not None
    if report.fault:
        return keypoints, report._replace(fault=insert_flags(report.fault, arguments))
    print(f"{calibration.format}: {report.world.describe()}")
    for warning in report.warnings:
        print(f"Warning: {insert_flags(warning, arguments)}")
    return keypoints, report

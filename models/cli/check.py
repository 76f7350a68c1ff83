"""Check a calibration against its keypoints, and report the probable fault."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from pose_kernels.io import InputError

from ..rig import CameraFit
from .inputs import add_input_arguments, read_and_check_inputs
from .outputs import check_output, check_suffix, choose_default_output, save_figure


def add_arguments(parser: ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--out", type=Path, help="the figure; default: rig.png")


def run(arguments: Namespace) -> None:
    from ..rig.figure import draw_rig  # matplotlib is slow to import

    output = arguments.out or choose_default_output(Path("rig.png"), "check")
    check_suffix(output, ".png")
    check_output(output, [arguments.calibration, arguments.keypoints])
    _, report = read_and_check_inputs(arguments)
    _print_table(report.fits)
    save_figure(output, draw_rig(report), "check")
    if report.fault:
        raise InputError(f"{arguments.calibration}: {report.fault}")
    print("The calibration fits the keypoints.")


def _print_table(fits: list[CameraFit]) -> None:
    width = max(len(name) for name in ("camera", *(fit.name for fit in fits)))
    print(f"{'camera':{width}}  detections matched  reprojection error  ray to joint")
    for fit in fits:
        errors = (f"{fit.pixels:.1f} px", f"{1000 * fit.distance:.0f} mm") if fit.matched else "--"
        matched = f"{fit.matched} of {fit.detections}"
        print("{:{width}}  {:>18}  {:>18}  {:>12}".format(fit.name, matched, *errors, width=width))

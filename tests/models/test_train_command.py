"""`pose-kernels train`."""

import csv
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from pose_kernels.geometry.skeleton import COCO17, HUMAN36M
from pose_kernels.models import CTP, HourglassGCN, RayGCN
from pose_kernels.models.cli import main
from pose_kernels.models.datasets import human36m
from pose_kernels.models.network import Network
from pose_kernels.models.training import curves, loop
from pose_kernels.models.training.paper_ctp import PAPER_CTP
from pose_kernels.models.training.paper_gcn import PAPER_GCN, read_splits
from tests.io.recordings import make_ring_cameras
from tests.io.writers import write_calibration
from tests.models.dataset_fixtures import write_3dhp_studio, write_human36m

SHORT_RUN = ["--epochs=3", "--steps-per-epoch=2", "--batch-size=4"]
ONE_STEP = ["--epochs=1", "--steps-per-epoch=1", "--batch-size=4"]
# It has dropout and batch norms, whose state a resumed run must also reproduce.
PAPER_GCN_OPTIONS = ["--model=hourglass-gcn", "--preset=paper", "--set=widths=[8,8,8]"]
WEIGHTS_NAME = "hourglass-gcn-paper.safetensors"
RAY_GCN_OPTIONS = ["--model=hourglass-gcn", "--set=widths=[16,16,16]", "--set=stages=1"]

KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from pose_kernels.models.cli import main

def save(checkpoint, file, save=torch.save):
    if checkpoint["global_step"] == 4:
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    save(checkpoint, file)

torch.save = save
torch.set_num_threads(int(sys.argv[1]))
main(sys.argv[2:])
"""

TWO_PROCESSES = """
import os, sys, torch
from pose_kernels.models.cli import main
from pose_kernels.models.training import curves, loop

rank, seen = os.environ["RANK"], []

def record_step(run, batch, _):
    seen.append((batch.inputs, torch.cat([p.detach().flatten() for p in run.parameters()])))
    if stop and run.global_step == 3:
        raise TimeoutError

def train(directory):
    return main([*sys.argv[1:], f"--out={directory}"])

loop._TrainingModule.on_train_batch_start, curves.plot_curves, stop = (
    record_step, lambda *_: None, False
)
# With one directory per rank, as on two machines, only rank 0 has a checkpoint in the second run.
codes = [train(f"machine{rank}"), train(f"machine{rank}")]
torch.save((codes, seen), f"seen{rank}.pt")
try:
    stop = True
    train("shared")
except TimeoutError:
    stop = False
    train("shared")
"""


@pytest.fixture(autouse=True)
def _disable_plots(monkeypatch, request):
    if "plot" not in request.node.name:
        monkeypatch.setattr(curves, "plot_curves", lambda *_: None)


def train(directory, *options):
    return main(["train", f"--out={directory}", *options])


def read_curves(directory):
    with (directory / "curves/metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_killed_run_resumes_to_the_same_weights_curves_and_plot(tmp_path, capsys):
    complete, killed, other = (tmp_path / name for name in ("whole", "killed", "other"))
    command = ["train", f"--out={killed}", *PAPER_GCN_OPTIONS, *SHORT_RUN]
    threads = str(torch.get_num_threads())
    child = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, threads, *command])
    assert child.returncode == -signal.SIGKILL and not (killed / WEIGHTS_NAME).exists()

    assert main(command) == 0
    assert "Resuming after epoch 1\nEpoch 2/3: error" in capsys.readouterr().out
    assert train(complete, *PAPER_GCN_OPTIONS, *SHORT_RUN) == 0
    assert (killed / WEIGHTS_NAME).read_bytes() == (complete / WEIGHTS_NAME).read_bytes()
    assert read_curves(killed) == read_curves(complete) and [
        row["step"] for row in read_curves(complete)
    ] == list("0246")
    assert (complete / "curves/curves.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in (killed / "checkpoint").iterdir()] == ["last.ckpt"]

    assert train(other, *PAPER_GCN_OPTIONS, *SHORT_RUN, "--seed=1") == 0
    assert (other / WEIGHTS_NAME).read_bytes() != (complete / WEIGHTS_NAME).read_bytes()
    for option, stored in [("--seed=1", "seed 0"), ("--set=views=2", "views 4")]:
        assert main([*command, option]) == 1
        assert f"last.ckpt: saved with different settings: {stored}" in capsys.readouterr().err


def test_compiled_training_writes_the_same_files(tmp_path, monkeypatch):
    graphs, compile_function = [], torch.compile

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, mode: compile_function(f, backend=backend))
    options = [*PAPER_GCN_OPTIONS, "--set=dropout=0", "--set=blocks=2", *SHORT_RUN]
    assert train(tmp_path / "eager", *options) == 0 and not graphs
    assert train(tmp_path / "compiled", *options, "--compile") == 0 and len(graphs) == 1
    eager, compiled = (tmp_path / name for name in ("eager", "compiled"))
    assert (eager / WEIGHTS_NAME).read_bytes() == (compiled / WEIGHTS_NAME).read_bytes()
    assert read_curves(eager) == read_curves(compiled)
    first, second = (torch.load(path / "checkpoint/last.ckpt") for path in (eager, compiled))
    assert first["pose_kernels"] == second["pose_kernels"]
    assert first["state_dict"].keys() == second["state_dict"].keys()


@pytest.mark.parametrize(
    ("recipe", "device", "mode"),
    [(PAPER_GCN, "cuda", "reduce-overhead"), (PAPER_GCN, "cpu", None), (PAPER_CTP, "cuda", None)],
)
def test_cuda_graphs_are_used_for_fixed_shapes_on_a_gpu(recipe, device, mode, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda f, mode: lambda *arguments: (mode, arguments))
    compiled = recipe.compile_losses(torch.device(device))
    for epoch in (0, recipe.epochs - 1):
        assert compiled.get_loss_function(epoch)("network", "batch") == (mode, ("network", "batch"))


def test_version_1_checkpoint_resumes(tmp_path, monkeypatch, capsys):
    def stop(run, *_):
        if run.global_step == 3:
            raise TimeoutError

    assert train(tmp_path / "whole", *RAY_GCN_OPTIONS, *SHORT_RUN) == 0
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(loop._TrainingModule, "on_train_batch_start", stop)
        train(tmp_path, *RAY_GCN_OPTIONS, *SHORT_RUN)
    checkpoint = torch.load(path := tmp_path / "checkpoint/last.ckpt")
    del checkpoint["curves"]
    settings = {"network": "hourglass-gcn", "seed": 0, "epochs": 3, "steps_per_epoch": 2}
    for version, code in [(3, 1), (1, 0)]:
        checkpoint["pose_kernels"] = {"version": version, "batch_size": 4, **settings}
        torch.save(checkpoint, path)
        assert train(tmp_path, *RAY_GCN_OPTIONS, *SHORT_RUN) == code
    assert "version 3 needs a newer release" in capsys.readouterr().err
    files = [
        directory / "hourglass-gcn.safetensors" for directory in (tmp_path, tmp_path / "whole")
    ]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_two_processes_share_the_weights_but_not_the_data(tmp_path):
    (tmp_path / "run.py").write_text(TWO_PROCESSES)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        *launcher,
        "--nproc-per-node=2",
        "run.py",
        "train",
        *PAPER_GCN_OPTIONS,
        *SHORT_RUN,
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment = os.environ | loopback | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as torchrun:
        try:
            output, _ = torchrun.communicate(timeout=240)
        finally:
            torchrun.terminate()  # unlike a kill, this lets it stop its workers
    assert torchrun.returncode == 0, output

    (codes, first), (other_codes, second) = (torch.load(tmp_path / f"seen{r}.pt") for r in (0, 1))
    assert len(first) == len(second) == 6
    assert len({inputs.sum().item() for inputs, _ in first + second}) == 12
    assert all(torch.equal(one[1], two[1]) for one, two in zip(first, second, strict=True))
    assert not torch.equal(first[0][1], first[-1][1])
    assert not (tmp_path / "machine1").exists() and output.count("Wrote") == 2
    assert codes == other_codes == [0, 1] and "have different checkpoints" in output
    resumed, complete = (
        tmp_path / directory / WEIGHTS_NAME for directory in ("shared", "machine0")
    )
    assert resumed.read_bytes() == complete.read_bytes()


@pytest.fixture
def calibration(tmp_path):
    """Three cameras, in millimetres with y down."""
    cameras, y_down = make_ring_cameras(3), torch.tensor([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
    cameras.R, cameras.t = cameras.R @ y_down, 1000 * cameras.t
    return f"--calibration={write_calibration(tmp_path, 'anipose', list('abc'), cameras)}"


@pytest.mark.parametrize("network_class", [RayGCN, CTP])
def test_calibration_fine_tunes_the_shipped_weights(network_class, calibration, tmp_path, capsys):
    assert train(tmp_path, f"--model={network_class.name}", calibration, *ONE_STEP) == 0
    assert "3 cameras, unit mm, up -y" in capsys.readouterr().out
    assert float(read_curves(tmp_path)[0]["held_out/error_mm"]) < 120
    tuned, shipped = (
        torch.cat([weight.flatten() for weight in network.parameters()])
        for network in (
            network_class.load(tmp_path / f"{network_class.name}.safetensors"),
            network_class.pretrained(),
        )
    )
    assert 0 < (tuned - shipped).abs().max() < 0.01


def test_paper_presets_train_on_a_calibration(calibration, tmp_path, capsys):
    assert (
        train(tmp_path, *PAPER_GCN_OPTIONS, calibration, "--views=c,a", "--workers=1", *ONE_STEP)
        == 0
    )
    network = HourglassGCN.load(tmp_path / WEIGHTS_NAME)
    assert (network.views, network.skeleton) == (2, COCO17)

    pytest.importorskip("torchvision")
    sizes = ["space_voxel=0.5", "cube_voxels=6", "coarse_voxel=0.5", "pose_widths=[8]"]
    options = [f"--set={size}" for size in (*sizes, "centre_widths=[8,8]")]
    options += [calibration, "--precision=bf16-mixed", "--epochs=3", "--steps-per-epoch=1"]
    assert train(tmp_path / "ctp", "--model=ctp", "--preset=paper", *options) == 0
    assert Network.load(tmp_path / "ctp/ctp-paper.safetensors").space_shape == (16, 16, 4)
    weights = f"--weights={tmp_path}/ctp/ctp-paper.safetensors"
    assert train(tmp_path / "shipped", "--model=ctp", weights) == 1
    assert "--weights has ctp-paper, not ctp: use --preset paper" in capsys.readouterr().err


def test_network_trained_on_human36m_can_be_evaluated(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(human36m, "TRAIN_SUBJECTS", ["S1"])
    labels = f"--labels={write_human36m(tmp_path)}"
    options = ["--epochs=1", "--steps-per-epoch=40", "--batch-size=8", "--learning-rate=0.03"]
    assert train(tmp_path, *PAPER_GCN_OPTIONS, labels, *options) == 0
    before, after = (float(row["held_out/error_mm"]) for row in read_curves(tmp_path))
    assert after < 0.7 * before
    assert HourglassGCN.load(tmp_path / WEIGHTS_NAME).skeleton == HUMAN36M
    assert main(["evaluate", labels, f"--weights={tmp_path / WEIGHTS_NAME}"]) == 0

    rig = HourglassGCN.load(tmp_path / WEIGHTS_NAME).rig
    assert rig.names[::4] == ("S1/54138969", "S9/54138969", "S11/54138969")
    assert train(tmp_path / "studio", *PAPER_GCN_OPTIONS, *ONE_STEP) == 0
    assert main(["evaluate", labels, f"--weights={tmp_path}/studio/{WEIGHTS_NAME}"]) == 1
    assert "trained for another rig, with cameras studio_0" in capsys.readouterr().err

    assert train(tmp_path / "ray", "--model=hourglass-gcn", labels) == 1
    assert "needs --model hourglass-gcn --preset paper" in capsys.readouterr().err

    write_human36m(tmp_path, skeleton=COCO17)
    assert train(tmp_path / "coco", *PAPER_GCN_OPTIONS, labels) == 1
    assert "the keypoints must have the joints of Human3.6M" in capsys.readouterr().err


def test_3dhp_holds_out_its_last_subject(tmp_path):
    for subject in range(1, 9):
        write_3dhp_studio(tmp_path / f"S{subject}/Seq1", frames=2, views=3)
    training, held_out, _ = read_splits(tmp_path, None, ["2", "0"])
    assert training.inputs.shape == (14, 2, 17, 2) and held_out.poses.shape == (2, 2, 17, 3)


def test_training_starts_from_a_weights_file_without_modifying_it(tmp_path, capsys):
    HourglassGCN(COCO17, 2, (4, 4, 4)).save(start := tmp_path / WEIGHTS_NAME)
    options = ["--model=hourglass-gcn", "--preset=paper", f"--weights={start}", *ONE_STEP]
    assert train(tmp_path, *options) == 1 and "could overwrite it" in capsys.readouterr().err
    assert train(tmp_path / "more", *options) == 0
    before, after = (
        HourglassGCN.load(directory / WEIGHTS_NAME) for directory in (tmp_path, tmp_path / "more")
    )
    assert 0 < (after.head.weight - before.head.weight).abs().max() < 1e-3
    assert after.embed[0].num_batches_tracked == 1


def test_divergence_is_reported_and_writes_no_weights(tmp_path, capsys):
    assert train(tmp_path, *PAPER_GCN_OPTIONS, *SHORT_RUN, "--learning-rate=1e30") == 1
    assert "training diverged in epoch 1: try a lower --learning-rate" in capsys.readouterr().err
    assert (
        not (tmp_path / WEIGHTS_NAME).exists() and not (tmp_path / "checkpoint/last.ckpt").exists()
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([*PAPER_GCN_OPTIONS, "--set=depth=3"], "unexpected keyword argument 'depth'"),
        ([*PAPER_GCN_OPTIONS, "--set=blocks=3"], "--set: blocks must be even"),
        ([*PAPER_GCN_OPTIONS, "--set=edges=[skeleton, bone]"], "got 'bone'"),
        ([*PAPER_GCN_OPTIONS, "--set=views=5"], "5 views, but only 4 cameras"),
        ([*PAPER_GCN_OPTIONS, "--set=skeleton=h36m"], "the joints of COCO-17, not Human3.6M"),
        ([*PAPER_GCN_OPTIONS, "--weights=some.safetensors"], "--set cannot change"),
        (["--model=ctp", "--set=joints=15"], "COCO's 17 joints"),
        (["--model=ctp", "--labels=h36m"], "h36m: No such file or directory"),
        (["--model=hourglass-gcn", "--set=skeleton=h36m"], "needs --labels"),
        (["--model=hourglass-gcn", "--set=body_size=0.1"], "body_size is 0.1: pass --labels"),
        (["--model=ctp", "--units=mm"], "--units needs --calibration"),
        (["--model=ctp", "RIG", "--views=a,d"], "no camera 'd', only a, b, c"),
        (["--model=ctp", "RIG", "--views=a"], "at least two cameras, got 1"),
    ],
)
def test_invalid_options_are_reported_and_write_nothing(
    options, cause, calibration, tmp_path, capsys
):
    assert train(tmp_path / "run", *[calibration if o == "RIG" else o for o in options]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_resuming_with_other_cameras_precision_or_poses_is_refused(tmp_path, capsys):
    cameras = make_ring_cameras(2, distortion=[0.1, 0, 0, 0])
    pairs = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    names = ["head_top", *(f"{side}_{pair}" for pair in pairs for side in "lr")]

    def train_with(cameras, *options, seed=0):
        path = write_calibration(tmp_path, "pose2sim", ["a", "b"], cameras)
        if cameras.fisheye is not None:
            path.write_text(path.read_text().replace("fisheye = false", "fisheye = true"))
        joints = np.random.default_rng(seed).normal(0, 0.3, (20, len(names), 3))
        np.savez(tmp_path / "bank.npz", joints=joints, joint_names=names, clip=range(20))
        inputs = f"--calibration={path}", f"--poses={tmp_path}", "--units=m", "--up=z"
        status = train(tmp_path / "run", *PAPER_GCN_OPTIONS, *ONE_STEP, *inputs, *options)
        return status, capsys.readouterr().err.partition("different settings: ")[2]

    assert train_with(cameras) == train_with(cameras) == (0, "")
    for expected, (status, settings) in {
        "K": train_with(cameras.replace(K=cameras.K * torch.tensor([1.01, 1, 1]))),
        "distortion": train_with(cameras.replace(distortion=[0.101, 0, 0, 0])),
        "fisheye": train_with(cameras.replace(fisheye=True)),
        "precision": train_with(cameras, "--precision=bf16-mixed"),
        "poses": train_with(cameras, seed=1),
    }.items():
        assert status == 1 and settings.startswith(expected)


def test_results_that_the_checkpoint_does_not_reproduce_are_kept(tmp_path, capsys):
    options, weights = [*PAPER_GCN_OPTIONS, *SHORT_RUN], tmp_path / WEIGHTS_NAME
    assert train(tmp_path, *options) == 0
    HourglassGCN(COCO17, 4, (8, 8, 8)).save(weights)
    other_weights = weights.read_bytes()
    assert train(tmp_path, *options) == 1 and "is not the weights of" in capsys.readouterr().err
    (tmp_path / "checkpoint/last.ckpt").unlink()
    assert train(tmp_path, *options) == 1 and "without a checkpoint" in capsys.readouterr().err
    assert weights.read_bytes() == other_weights
    weights.unlink()
    assert train(tmp_path, *options) == 1 and "metrics.csv: it exists" in capsys.readouterr().err


def test_fine_tuning_that_raises_the_error_writes_no_weights(calibration, tmp_path, capsys):
    options = ["--model=hourglass-gcn", calibration, *ONE_STEP, "--learning-rate=10"]
    for _ in range(2):  # the second run resumes
        assert train(tmp_path, *options) == 1
        assert "fine-tuning raised the held-out error" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.safetensors"))

import contextlib
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pose_kernels as pk
from pose_kernels.ops import availability, backends
from pose_kernels.ops.plan_cache import clear_plans

from .harness import differentiate, make_grad_outputs
from .problems import SMALL
from .targets import OPS, each_op_and_target, is_default_kernel

DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available()]


@contextlib.contextmanager
def spy_on(op, backend, device, direction):
    module = backends.get_backend_module(op, backend, torch.device(device))
    plan, spy = getattr(module, f"plan_{direction}"), mock.Mock(module=module.__name__)

    def plan_with_spy(inputs):
        kernel = plan(inputs)
        return lambda *arguments: (spy(), kernel(*arguments))

    clear_plans()
    with mock.patch.object(module, f"plan_{direction}", plan_with_spy):
        yield spy
    clear_plans()


def run_python(code, **environment):
    command = [sys.executable, "-P", "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", OPS)
def test_a_native_kernel_serves_by_default(op, device):
    with warnings.catch_warnings(), spy_on(op, "auto", device, "forward") as forward:
        warnings.simplefilter("error", pk.ReferenceFallbackWarning)
        SMALL[op]().to(device)()
    assert forward.call_count == 1
    on_gpu = "triton" if op in ("graph_conv", "render_heatmaps") else "cuda"
    expected = "cpu" if device == "cpu" else on_gpu
    assert forward.module.endswith(f".{expected}")


@pytest.fixture
def two_gpus(monkeypatch):
    """The real probes, on an H100 as GPU 0 and a T4 as GPU 1."""
    import triton

    from pose_kernels.ops import triton_launch  # before the settings that it reads are mocked

    extension = mock.Mock(on_host=False, toolkit="13.0", **{"get_unusable_reason.return_value": ""})
    monkeypatch.setattr(availability, "load_cuda_extension", lambda: extension)
    monkeypatch.setattr(availability, "_get_gpu_unavailable_reason", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (7, 5)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["H100", "T4"].__getitem__)
    monkeypatch.setattr(triton, "knobs", mock.Mock(**{"runtime.interpret": False}))
    monkeypatch.setattr(triton_launch, "get_driver", mock.Mock())
    monkeypatch.setattr(backends, "importlib", mock.Mock(import_module=lambda name: name))
    monkeypatch.setattr(backends, "_find_module", backends._find_module.__wrapped__)
    return extension


def find_default_backend(op, gpu):
    module, reason = backends._find_module(op, "auto", torch.device("cuda", gpu))
    return module.rpartition(".")[2] if module else reason


@pytest.mark.parametrize("op", ["unproject", "soft_argmax", "soft_argmax_2d"])
def test_cuda_is_preferred_where_it_serves_the_tensors_device(two_gpus, op):
    assert [find_default_backend(op, gpu) for gpu in (0, 1)] == ["cuda", "cuda"]
    two_gpus.get_unusable_reason.side_effect = ["no kernel image", ""].__getitem__
    assert [find_default_backend(op, gpu) for gpu in (0, 1)] == ["triton", "cuda"]


def test_triton_is_skipped_on_sm_75(two_gpus):
    assert find_default_backend("graph_conv", 0) == "triton"
    assert "capability 7.5" in find_default_backend("graph_conv", 1)
    assert find_default_backend("render_heatmaps", 1) == "cuda"


def test_triton_is_skipped_without_a_c_compiler(two_gpus, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "C compiler" in find_default_backend("graph_conv", 0)
    assert find_default_backend("render_heatmaps", 0) == "cuda"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_use_backend_holds_while_checkpointing_recomputes(device, reentrant):
    problem, observed = SMALL["graph_conv"]().to(device), []

    def run_layer(*inputs):
        observed.append((backends.get_backend(), torch.autograd.is_multithreading_enabled()))
        return problem(*inputs)[0]

    with pk.use_backend("reference"):
        checkpoint(run_layer, *problem.leaves(), use_reentrant=reentrant).sum().backward()
    # Only a GPU has a thread of its own. On the CPU the flag shows that none would be used.
    assert observed == [("reference", False)] * 2
    assert torch.autograd.is_multithreading_enabled()


@each_op_and_target(is_default_kernel)
def test_backward_runs_where_forward_ran(op, target):
    problem = SMALL[op]().to(target.device)
    leaves = problem.leaves()
    outputs = problem(*leaves)
    with spy_on(op, target.backend, target.device, "backward") as spy, pk.use_backend("reference"):
        torch.autograd.backward(outputs, make_grad_outputs(outputs))
    assert spy.call_count == 1


def test_a_compiled_function_follows_the_choice_of_back_end():
    logits = torch.randn(1, 2, 3, 3, 3)
    compiled = torch.compile(lambda x: pk.soft_argmax(x), fullgraph=True, backend="eager")
    with spy_on("soft_argmax", "cpu", "cpu", "forward") as kernel:
        for backend, calls in [("cpu", 1), ("reference", 1), ("cpu", 2)]:
            with pk.use_backend(backend):
                compiled(logits)
            assert kernel.call_count == calls


def test_use_backend_nests_unwinds_and_is_thread_local():
    logits = torch.randn(1, 2, 3, 3, 3)
    with spy_on("soft_argmax", "cpu", "cpu", "forward") as kernel, pk.use_backend("reference"):
        with pytest.raises(KeyError), pk.use_backend("cpu"):
            pk.soft_argmax(logits)
            raise KeyError
        pk.soft_argmax(logits)
        assert kernel.call_count == 1
        thread = threading.Thread(target=pk.soft_argmax, args=(logits,))
        thread.start()
        thread.join()
        assert kernel.call_count == 2


def test_an_unknown_backend_raises():
    with pytest.raises(ValueError, match="'metal'"), pk.use_backend("metal"):
        pass


def test_a_forced_back_end_that_cannot_serve_raises():
    with pk.use_backend("cuda"), pytest.raises(RuntimeError, match="no cuda kernel"):
        SMALL["graph_conv"]()()
    with pk.use_backend("cpu"), pytest.raises(RuntimeError, match="meta"):
        SMALL["soft_argmax"]().to("meta")()


@pytest.mark.filterwarnings("ignore::pose_kernels.ReferenceFallbackWarning")
@pytest.mark.parametrize("op", OPS)
def test_meta_tensors_give_shapes(op):
    problem = SMALL[op]()
    assert [y.shape for y in problem.to("meta")()] == [y.shape for y in problem()]


@each_op_and_target(lambda target: target.backend == "cpu" and is_default_kernel(target))
def test_calls_from_several_threads_do_not_share_scratch(op, target):
    problems = [SMALL[op](batch=40) for _ in range(4)] * 3
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(differentiate, problems)), list(map(differentiate, problems)))


def test_without_the_extension_ops_warn_and_report_the_reason():
    printed = run_python(
        "import sys, warnings, torch\n"
        "sys.modules['pose_kernels._cpu'] = None\n"
        "import pose_kernels as pk\n"
        "print({s.name: s for s in pk.backend_report()}['cpu'])\n"
        "with warnings.catch_warnings(record=True) as caught:\n"
        "    print(pk.soft_argmax(torch.zeros(1, 1, 3, 5, 1)).round().tolist())\n"
        "print(caught[0].category.__name__)"
    )
    assert "available=False" in printed
    assert "does not load" in printed
    assert "[[[1.0, 2.0, 0.0]]]\nReferenceFallbackWarning" in printed


def test_the_ops_import_only_torch_and_numpy():
    printed = run_python(
        "import sys, numpy, torch\n"
        "before = {name.split('.')[0] for name in sys.modules}\n"
        "import pose_kernels as pk\n"
        "pk.soft_argmax(torch.zeros(1, 1, 2, 2, 2, requires_grad=True)).sum().backward()\n"
        "print(*{name.split('.')[0] for name in sys.modules} - before)\n"
        "assert not {'pose_kernels.models', 'torch._dynamo'} & set(sys.modules)"
    )
    # Triton comes with torch, whose FLOP counter imports it.
    imported = {name for name in printed.split() if not name.startswith("_sysconfigdata")}
    assert imported - sys.stdlib_module_names <= {"pose_kernels", "triton"}

"""Build, test, sanitize and time everything on this machine's GPU, with no network.

CPU-bound work runs concurrently: the build, the tests, and benchmark processes that compile and
then block. Those are released one at a time, so each is timed on an otherwise idle machine.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from bench import report
from bench.results import NETWORKS, OPS, Row, read_results, write_results
from bench.tables import format_machine
from tools.junit import JUnitReport, read_junit_report
from tools.logged_process import REPOSITORY_ROOT, LoggedProcess

STAGES = ("build", "tests", "sanitize", "kernels", "baselines")
BACKENDS = ("triton", "cuda")
SANITIZER_TOOLS = {"memcheck": ["--report-api-errors=no", "--padding=32"], "racecheck": []}
SMALL_LAUNCHES = "test_small_launches"
# The view page's tests import selenium, which a GPU machine may lack. Neither path has GPU tests.
GPU_TEST_PATHS = ("tests", "--ignore=tests/gpu_code", "--ignore=tests/view/test_view_page.py")
ACCEPTED_OUTCOMES = ("passed", "deselected", "cannot run")
# By default all compute-sanitizer processes share ten ports, in the range that Linux also gives
# to outgoing connections. Here each gets a separate block, below that range.
SANITIZER_BASE_PORT = 24000
SANITIZER_PORT_COUNT = 100
MAX_REPORTED_FAILURES, MAX_REPORTED_OUTPUT_LINES, MAX_LINE_LENGTH = 15, 30, 170
EXIT_TIMEOUT_SECONDS = 30
# Warnings are not errors here: a GPU machine has other library versions than the filters in
# pyproject.toml were written for, and may lack pytest-timeout, whose setting then warns.
PYTEST_OPTIONS = ("--override-ini=filterwarnings=", "--disable-warnings", "-q", "--tb=short")


class PytestRun(NamedTuple):
    """A pytest invocation. `keywords` is its -k expression, without the user's filters."""

    python: Path
    arguments: Sequence[str]
    keywords: str | None = None
    wrapper: Sequence[str] = ()  # a command that runs pytest, such as compute-sanitizer

    def make_command(self, *options: str, filters: Sequence[str | None] = ()) -> list[object]:
        keywords = " and ".join(f"({term})" for term in (self.keywords, *filters) if term)
        pytest = [self.python, "-m", "pytest", "-p", "no:cacheprovider", *PYTEST_OPTIONS]
        return [*pytest, *self.arguments, *options, "-k", keywords]


_HEADLINE_SIZES = ("size0", "size1")


def make_keyword_expression(term: str) -> str:
    """Return the -k expression for `term`, without the other terms that contain it."""
    others = (other for other in (*OPS, *_HEADLINE_SIZES) if term in other and term != other)
    return " and not ".join([term, *others])


def list_benchmark_groups(kind: str, ops: Sequence[str], precisions: Sequence[str]) -> list[tuple]:
    """Return the -k terms of each process that times "kernels" or "baselines"."""
    groups: list[tuple] = []
    for op in ops:
        sizes = ["size0"] if op in NETWORKS else [*_HEADLINE_SIZES]
        if op in ("graph_conv", "unproject"):
            sizes.append("size")  # all further sizes, which time the op's options
        groups += itertools.product([op], *([sizes] if kind == "baselines" else []), precisions)
    return groups


class GpuCheckRunner:
    def __init__(self, options: argparse.Namespace, cleanup: contextlib.ExitStack) -> None:
        self.options, self.cleanup = options, cleanup
        self.start_time = time.monotonic()
        self.deadline = self.start_time + options.check_limit
        self.run_directory = options.build_dir / "run"
        shutil.rmtree(self.run_directory, ignore_errors=True)
        self.run_directory.mkdir(parents=True)
        options.out.mkdir(parents=True, exist_ok=True)
        self.log = cleanup.enter_context((options.out / "gpu.log").open("w", buffering=1))
        self.lock = threading.Lock()
        self.stages: list[Row] = []
        self.failures: list[str] = []
        self.benchmarks: list[LoggedProcess] = []
        self.pytest_runs: dict[str, PytestRun] = {}
        self.futures: list[Future] = []
        self.executor = ThreadPoolExecutor(16)
        self.environment = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "220"}
        if options.tiny:
            self.environment |= {"TRITON_INTERPRET": "1", "POSE_KERNELS_CUDA_ON_HOST": "1"}

    def start_process(self, name: str, command: Sequence[object], **env: str) -> LoggedProcess:
        job = LoggedProcess(name, command, self.run_directory, self.environment | env)
        self.cleanup.callback(job.stop)
        return job

    def record_stage(self, stage: str, outcome: str, seconds: float, summary: str) -> None:
        with self.lock:
            row: Row = {"stage": stage, "outcome": outcome}
            self.stages.append(row | {"seconds": round(seconds), "summary": summary})
            self.save_results()
        print(f"[{time.monotonic() - self.start_time:4.0f} s] {stage}: {outcome}", flush=True)

    def start_pytest(self, name: str, run: PytestRun, *options: str, **env: str) -> LoggedProcess:
        """Start `run` with the user's filters."""
        filters = [self.options.keywords]
        filters += [
            f"not ({make_keyword_expression(op)})" for op in OPS if op not in self.options.ops
        ]
        junit_option = f"--junitxml={self.run_directory / name}.xml"
        command = run.make_command(*options, junit_option, filters=filters)
        self.pytest_runs[name] = run
        return self.start_process(name, [*run.wrapper, *command], **env)

    def selects_tests_without_filters(self, name: str) -> bool:
        command = self.pytest_runs[name].make_command("--collect-only")
        job = self.start_process(f"{name}-unfiltered", command)
        job.wait(time.monotonic() + self.options.check_limit)
        return job.process.returncode == 0

    def get_outcome(self, job: LoggedProcess, tests: JUnitReport | None) -> str:
        if job.name.startswith(tuple(SANITIZER_TOOLS)) and "Device not supported" in job.output:
            return "cannot run"  # as in some sandboxes
        if job.stopped:
            return "timed out"
        status = job.process.returncode
        if job.name not in self.pytest_runs:
            return "passed" if status == 0 else "failed"
        if tests is None or tests.failures:
            return "failed"
        if not tests.counts:
            # compute-sanitizer replaces pytest's status 5 when no CUDA call was made.
            is_clean_exit = status == 5 or job.name.startswith(tuple(SANITIZER_TOOLS))
            if not is_clean_exit:
                return "failed"
            return "deselected" if self.selects_tests_without_filters(job.name) else "no tests ran"
        if status != 0:
            return "failed"
        return "passed" if tests.counts["passed"] else "no tests ran"

    def collect_result(self, job: LoggedProcess) -> tuple[str, str]:
        """Store an exited process's log and failures, and return its outcome and a summary."""
        tests = read_junit_report(self.run_directory / f"{job.name}.xml")
        outcome, output = self.get_outcome(job, tests), job.output
        summary = [tests.format_counts() if tests else ""]
        summary += re.findall(r"^=+ (\w+ SUMMARY: .*)", output, re.MULTILINE)[-1:]
        with self.lock:
            self.log.write(f"\n######## {job.name}\n$ {shlex.join(job.command)}\n{output}")
            self.log.write(f"[{job.describe_exit()}]\n")
            if outcome not in ACCEPTED_OUTCOMES:
                summary.append(job.describe_exit())
                details = tests.failures[:MAX_REPORTED_FAILURES] if tests else []
                # Status 1 with failed tests is a normal pytest exit. Any other needs the output.
                if not details or job.process.returncode != 1:
                    details += output.splitlines()[-MAX_REPORTED_OUTPUT_LINES:] or ["(no output)"]
                self.failures.append(f"{job.name}: {outcome}, {job.describe_exit()}")
                self.failures += [f"    {line}" for line in details]
        return outcome, ", ".join(filter(None, summary))

    def wait_and_record(self, job: LoggedProcess) -> bool:
        job.wait(self.deadline)
        outcome, summary = self.collect_result(job)
        self.record_stage(job.name, outcome, time.monotonic() - job.start_time, summary)
        return outcome == "passed"

    def start_build(self, name: str, *settings: str) -> tuple[LoggedProcess, Path]:
        directory = self.options.build_dir / name
        command = [
            sys.executable,
            REPOSITORY_ROOT / "tools" / "side_build.py",
            directory,
            *settings,
        ]
        return self.start_process(name, command), directory / "bin" / "python"

    def start_tests(self, name: str, python: Path, markers: str, core_fraction: float) -> None:
        parallel = []
        if self.options.tiny:
            run = PytestRun(python, ["tests/ops", "-m", markers], SMALL_LAUNCHES)
        else:
            arguments = [*GPU_TEST_PATHS, "-m", f"gpu and ({markers})", "--durations=8"]
            run = PytestRun(python, arguments)
            workers = max(1, round(core_fraction * len(os.sched_getaffinity(0))))
            parallel = [f"-n{workers}", "--dist=worksteal", "--max-worker-restart=6"]
        job = self.start_pytest(name, run, *parallel, TORCHINDUCTOR_COMPILE_THREADS="1")
        self.futures.append(self.executor.submit(self.wait_and_record, job))

    def start_sanitizers(self, python: Path) -> None:
        sanitizer = shutil.which("compute-sanitizer")
        if sanitizer is None or self.options.tiny:
            summary = "needs compute-sanitizer on the PATH, and a GPU"
            self.record_stage("sanitize", "cannot run", 0, summary)
            return
        # Exclude torch's kernels, and API errors that libraries trigger and handle.
        flags = ["--error-exitcode=1", "--print-limit=10", "--kernel-name-exclude=kns=_ZN2at"]
        flags.append(f"--max-connections={SANITIZER_PORT_COUNT}")
        combinations = itertools.product(SANITIZER_TOOLS, self.options.backends)
        for index, (tool, backend) in enumerate(combinations):
            port = SANITIZER_BASE_PORT + index * SANITIZER_PORT_COUNT
            prefix = [sanitizer, f"--tool={tool}", f"--port={port}", *flags, *SANITIZER_TOOLS[tool]]
            arguments = ["tests/ops/test_gpu.py", "-m", backend]
            run = PytestRun(python, arguments, SMALL_LAUNCHES, prefix)
            self.futures.append(self.executor.submit(self.run_sanitizer, f"{tool}-{backend}", run))

    def run_sanitizer(self, name: str, run: PytestRun) -> None:
        # Without torch's caching allocator, the tool knows the bounds of each tensor.
        job = self.start_pytest(name, run, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        job.wait(self.deadline)
        # With no output but its banner the tool has not run a test, so a retry hides no finding.
        if not job.stopped and not job.output.replace("COMPUTE-SANITIZER", "").strip("= \n"):
            print(f"{name}: no output, {job.describe_exit()}; retrying once", flush=True)
            job = self.start_pytest(name, run, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        self.wait_and_record(job)

    def start_benchmarks(self, python: Path, kind: str) -> None:
        """Start the processes that time "kernels" or "baselines"."""
        options = self.options
        groups = list_benchmark_groups(kind, options.ops, options.precisions)
        for terms in [()] if options.tiny and groups else groups:
            name = "-".join([kind, *terms])
            arguments = [
                "bench",
                "--tiny" if options.tiny else "--device=cuda",
                f"--backends={','.join(BACKENDS)}",
                f"--precisions={','.join(options.precisions)}",
                f"--results={self.run_directory / name}.json",
                f"--gate={self.run_directory / name}.gate",
            ]
            kinds = "kernel_" if kind == "kernels" else "eager_ or compiled_"
            keywords = " and ".join([f"({kinds})", *map(make_keyword_expression, terms)])
            run = PytestRun(python, arguments, keywords)
            # The last --backends takes effect. As a user's filter, it is not in `run`.
            backends = f"--backends={','.join(options.backends)}"
            # Networks have many kernels, and take the longest to compile.
            threads = "1" if {*NETWORKS}.isdisjoint(terms) else "4"
            job = self.start_pytest(name, run, backends, TORCHINDUCTOR_COMPILE_THREADS=threads)
            self.benchmarks.append(job)

    def time_sequentially(self) -> None:
        gates = {job: self.run_directory / f"{job.name}.gate" for job in self.benchmarks}
        for job, gate in gates.items():
            job.wait(self.deadline, gate.exists)
        for future in self.futures:
            future.result()
        start = time.monotonic()
        print(f"[{start - self.start_time:4.0f} s] compilation finished", flush=True)
        for job in sorted(gates, key=lambda job: not job.name.startswith("kernels")):
            gates[job].unlink(missing_ok=True)
            job.wait(start + self.options.timing_limit, gates[job].exists)
            self.save_results()
        seconds = time.monotonic() - start
        # Processes block again when done, since an exit would disturb the next one's timing.
        for gate in gates.values():
            gate.unlink(missing_ok=True)
        for job in gates:
            job.wait(time.monotonic() + EXIT_TIMEOUT_SECONDS)
        if outcomes := {self.collect_result(job)[0] for job in gates}:
            rejected = ", ".join(sorted(outcomes - {*ACCEPTED_OUTCOMES}))
            outcome = rejected or ("passed" if "passed" in outcomes else "deselected")
            row_count = len(self.merge_results()["rows"])
            self.record_stage("timing", outcome, seconds, f"{row_count} benchmarks")

    def merge_results(self) -> dict:
        parts = [read_results(path) for path in sorted(self.run_directory.glob("*.json"))]
        machines = [part["machine"] for part in parts]
        # Processes that started before the build finished list fewer back ends.
        machine = max(machines, key=lambda machine: len(machine["backends"]), default=None)
        rows = [row for part in parts for row in part["rows"]]
        return {"machine": machine, "stages": self.stages, "rows": rows}

    def save_results(self) -> None:
        write_results(self.options.out / "gpu.json", **self.merge_results())

    def run_stages(self) -> None:
        options, stages = self.options, self.options.stages
        cuda = "CUDA_ON_HOST" if options.tiny else "CUDA"
        if "build" in stages:
            build, built = self.start_build("build", f"-Ccmake.define.POSE_KERNELS_{cuda}=ON")
        # Stages that need no C++ kernels start at once, on a build of only `_runtime`.
        sources, python = self.start_build("sources", "-Ccmake.define.POSE_KERNELS_RUNTIME_ONLY=ON")
        if not self.wait_and_record(sources):
            return
        if "tests" in stages:
            markers = "triton or reference" if "triton" in options.backends else "reference"
            self.start_tests("tests-triton", python, markers, 0.6)
        if "baselines" in stages:
            self.start_benchmarks(python, "baselines")

        if "build" in stages:
            python = built if self.wait_and_record(build) else python
        elif any(importlib.metadata.distributions(name="pose-kernels")):
            python = Path(sys.executable)
        if "tests" in stages and "cuda" in options.backends:
            self.start_tests("tests-cuda", python, "not (triton or reference or cpu)", 0.3)
        if "sanitize" in stages:
            self.start_sanitizers(python)
        if "kernels" in stages:
            self.start_benchmarks(python, "kernels")
        self.time_sequentially()

    def print_summary(self) -> bool:
        """Print failures and tables, and return whether every stage has an accepted outcome."""
        results = self.merge_results()
        print(*(line[:MAX_LINE_LENGTH] for line in self.failures), sep="\n")
        if results["rows"]:
            print(format_machine(results["machine"]))
            print(report.format_terminal_summary(report.group_by_workload(results["rows"])))
        print(report.format_stages_table(self.stages))
        print(f"{time.monotonic() - self.start_time:.0f} s; results and log in {self.options.out}")
        return all(stage["outcome"] in ACCEPTED_OUTCOMES for stage in self.stages)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="stages to run")
    add("--ops", nargs="+", choices=OPS, default=OPS, help="ops and networks")
    add("--backends", nargs="+", choices=BACKENDS, default=BACKENDS, help="back ends to check")
    add("--precisions", nargs="+", default=["float32", "bfloat16"], help="also tf32, float16")
    add("-k", dest="keywords", help="selects tests and benchmarks, as pytest's -k does")
    add("--out", type=Path, default="build/gpu-check", help="directory for gpu.json and gpu.log")
    add("--build-dir", type=Path, default="build/gpu-check", help="directory for all other files")
    add("--check-limit", type=float, default=240, help="timeout before timing, in seconds")
    add("--timing-limit", type=float, default=150, help="timeout of the timing, in seconds")
    add("--tiny", action="store_true", help="smoke test of every stage, on the CPU")
    options = parser.parse_args(arguments)
    options.out, options.build_dir = options.out.resolve(), options.build_dir.resolve()
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    with contextlib.ExitStack() as cleanup:
        runner = GpuCheckRunner(parse_options(arguments), cleanup)
        runner.run_stages()
        return 0 if runner.print_summary() else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stops the subprocesses too
    sys.exit(main())

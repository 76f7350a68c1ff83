"""A pytest plugin for CI: a skip is a failure unless the hardware or Python version requires it."""

import re

import pytest

# `each_target` and its relatives select no target when they ask for a GPU and there is none.
_NO_TARGET = re.compile(r"got empty parameter set for \((\w+, )*target\)")


class SkipPolicy:
    def __init__(self, has_gpu, python_version):
        self.has_gpu, self.python_version = has_gpu, python_version

    def is_skip_allowed(self, node, reason):
        if self.python_version >= (3, 15) and "onnxruntime" in reason:
            return True  # it has no wheel
        if self.has_gpu:
            return "needs a machine without a GPU" in reason
        return bool(node.get_closest_marker("gpu") or _NO_TARGET.search(reason))

    def fail_forbidden_skip(self, node, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            _, _, reason = report.longrepr
            if not self.is_skip_allowed(node, reason):
                report.outcome = "failed"
                report.longrepr = f"POSE_KERNELS_FORBID_SKIPS=1 forbids this skip. {reason}"
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        return self.fail_forbidden_skip(item, (yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector):
        return self.fail_forbidden_skip(collector, (yield))

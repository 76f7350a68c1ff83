"""Bounded caches of what was decided for one signature of a call."""

from collections.abc import Callable
from typing import Any

try:
    from pose_kernels._runtime import get_signature
except ImportError:  # sources that were not built: every call is then planned anew

    def get_signature(getters: tuple[Callable[[], object], ...], *arguments: Any) -> bytes | None:
        return None


MAX_PLANS = 512
_caches: list["PlanCache[Any]"] = []


class PlanCache[Plan](dict[bytes | None, Plan]):
    """Plans by signature: each tensor's device, dtype, shape, strides, alignment and
    `requires_grad`, and the values of all other arguments. None is never a key."""

    def __init__(self) -> None:
        _caches.append(self)

    def store(self, signature: bytes | None, plan: Plan) -> Plan:
        if signature is not None:
            # Clearing is atomic, so no lock is needed, and a working set is soon planned again.
            if len(self) >= MAX_PLANS:
                self.clear()
            self[signature] = plan
        return plan


def clear_plans() -> None:
    """For tests and tuning, after they change something that no signature holds."""
    for cache in _caches:
        cache.clear()


__all__ = ["MAX_PLANS", "PlanCache", "clear_plans", "get_signature"]

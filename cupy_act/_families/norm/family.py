"""The forward and the backward call of a norm."""

import dataclasses

from ..._core.arrays import Views
from ..._core.family import Family
from ..._core.plan import Plan, Target
from ..._core.portable import Work
from ..gradients import Backward, Forward
from . import plan
from .formula import Norm


class _Kernels(Norm):
    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        return plan.norm(self, views, target)

    def compute(self, work: Work) -> None:
        from . import portable

        portable.norm(self, work)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormForward(_Kernels, Forward):
    kind = "norm"

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> Family:
        return NormBackward.of(self, wrt=wrt)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormBackward(_Kernels, Backward):
    kind = "norm_backward"
    differentiable = ("x", "gate", "weight")

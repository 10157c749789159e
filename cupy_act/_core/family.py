"""What a family of kernels states about itself. The framework bridges are written against this alone.

An instance is one configured call: an op's method with its options, but without arrays. Its `text` is what travels
through caches, exported PyTorch programs and XLA attributes, so field names are a stored format: add fields with a
default, and never rename one.
"""

import dataclasses
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from .arrays import Shape, Spec, Specs, Views, differ, memory_order, strides_in_order
from .dtypes import FLOATS, Array
from .plan import Plan, Target
from .portable import Work

FORMAT = 1

Labels = tuple[str | None, ...]


class Axes(NamedTuple):
    """Names each axis of each array, so that vmap and sharding can split the call.

    Axes with the same label are split together. A result that lacks one of the inputs' labels is a sum over that axis.
    """

    labels: Mapping[str, Labels]  # of each input and result; None is an axis that belongs to no other array
    whole: frozenset[str] = frozenset()  # labels that cannot be split
    shapes: Mapping[str, Shape] = {}  # for arrays whose labels fit only after a reshape
    batched: frozenset[str] = frozenset()  # if vmap maps only these, the batch can be their leading axis in one call


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family(ABC):
    kind: ClassVar[str]  # names the class in a text
    integer_inputs: ClassVar[frozenset[str]] = frozenset()
    counts: ClassVar[frozenset[str]] = frozenset()  # integer inputs that may come from the host
    row_ids: ClassVar[frozenset[str]] = frozenset()  # those `counts` that have a value per row, and not per group
    in_place: ClassVar[tuple[frozenset[str], ...]] = ()  # a result may overwrite an input that is in its set
    is_gradient: ClassVar[bool] = False  # it is a backward call

    name: str  # the op's, for errors
    keep_padding: bool = False
    order: str = "C"  # with "K", new results that are shaped like x keep the order of its axes in memory
    unrounded: tuple[str, ...] = ()  # results that a bridge will add up further, so they stay at least float32

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    @abstractmethod
    def outputs(self, inputs: Specs) -> dict[str, Spec]:
        """Check the inputs and describe the results."""

    @abstractmethod
    def axes(self, inputs: Specs) -> Axes:
        """Labels the axes of the inputs and the results."""

    @abstractmethod
    def plan(self, views: Views, kept: frozenset[str], target: Target) -> Plan:
        """The kernels to launch on a GPU.

        `views` has the inputs and the results. The padding rows of the results in `kept` must not be written.
        """

    @abstractmethod
    def compute(self, work: Work) -> None:
        """The portable code: makes the results with `work`'s array operations.

        Counts may be out of range, since only those on the host have been checked. Families import this code on first
        use, so that a program on a GPU does not pay for it.
        """

    def workspace_of(self, inputs: Specs) -> Any:
        """A bound on the plan's workspace in bytes, for a JAX program with symbolic sizes.

        It leaves out the groups' offsets and the partial sums, which the JAX bridge adds for every family.
        """
        return 0

    def result_names(self, inputs: Collection[str]) -> tuple[str, ...]:
        """The keys of `outputs`, from the inputs' names alone."""
        return ("y",)

    def takes_integers(self, name: str, dtype: str) -> bool:
        """Whether this input is read as integers. If not, a NumPy array of integers counts as float64."""
        return name in self.integer_inputs

    def check_counts(self, name: str, values: Array, inputs: Specs) -> None:
        """Raise for bad values in one of `counts`. Called only when they are on the host."""
        raise NotImplementedError

    def carriers(self) -> tuple[str, ...]:
        """The results of a forward call through which a gradient flows. They come first among its results."""
        return ("y",)

    def updates(self) -> Mapping[str, str]:
        """From each result that is an input with a few rows changed, such as a pool, to that input.

        A bridge may have such a result written into the input's own memory, and spare the copy.
        """
        return {}

    def for_training(self) -> "Family":
        """The call to make when a gradient will be needed. Its result "saved_a" is kept in place of input "a"."""
        return self

    def backward(self, wrt: tuple[str, ...], x_dtype: str) -> "Family":
        """The call that gives the gradients of the inputs in `wrt`. Raises for a call that has none.

        It takes the saved inputs and a gradient for each carrier, such as "dy", and gives "dx" for "x" and so on.
        `x_dtype` is the dtype that x had before it was saved.
        """
        raise TypeError(f"{self.name}: this call has no backward kernel")

    def require_derivatives(self) -> None:
        """Raises the family's own error if the call cannot be differentiated. A backward call passes."""
        if not self.is_gradient:
            self.backward((), "float32")

    def adjoint(self, inputs: Collection[str], x_rank: int) -> "Family | None":
        """If y is linear in x, the only float input: the forward call that takes dy as its x, and gives dx as its y.

        Autograd then need not keep x.
        """
        return None

    def out_label(self, result: str) -> str:
        """What errors call the buffer for a result: the name that the user gave it."""
        return f"out.{result.removeprefix('d')}" if self.is_gradient else "out"

    def out_keyword(self, results: Collection[str]) -> str:
        """The keyword argument, such as "out", by which the user gave the buffer for the first of these results."""
        return self.out_label(next(iter(results))).partition(".")[0]

    def results(self, inputs: Specs, outs: Specs) -> dict[str, Spec]:
        """`outputs` after the options `order` and `unrounded`. Checks the caller's buffers, `outs`, against them."""
        x = inputs["x"]
        results = self.outputs(inputs if x.strides is None else {**inputs, "x": Spec(x.shape, x.dtype)})
        if self.order == "K" and x.strides is not None:
            order = memory_order(x.shape, x.strides)
            for name in results.keys() & {"y", "dx", "dup", "saved_x", "saved_up"}:
                results[name] = results[name]._replace(strides=strides_in_order(results[name].shape, order))
        for name in self.unrounded:
            if results[name].dtype != "float64":
                results[name] = results[name]._replace(dtype="float32")
        if self.keep_padding and not outs:
            raise ValueError(f'{self.name}: padding="keep" needs out, whose padding rows it keeps')
        for name, out in outs.items():
            label = self.out_label(name)
            if name not in results:
                raise ValueError(f"{self.name}: {label} was given, but this call has no such result")
            self.require_shape(label, out, results[name].shape)
            if not self.can_store(results[name].dtype, out.dtype):
                raise TypeError(f"{self.name}: {label} must have dtype {results[name].dtype}, got {out.dtype}")
        return results

    def may_be_dense(self, inputs: Collection[str]) -> Collection[str]:
        """Results whose strides only leave gaps between their rows, which a framework without strides omits."""
        return ()

    def can_store(self, result_dtype: str, out_dtype: str) -> bool:
        """Whether a caller's buffer of `out_dtype` may receive a result of `result_dtype`."""
        return result_dtype == out_dtype

    def kept(self, outs: Any) -> frozenset[str]:
        """Those of the caller's buffers whose padding rows must stay as they are."""
        return frozenset(outs if self.keep_padding else ())

    def require_dtype(self, name: str, spec: Spec, *allowed: str) -> None:
        if spec.dtype not in allowed:
            raise TypeError(f"{self.name}: {name} must have dtype {_one_of(allowed)}, got {spec.dtype}")

    def require_floats(self, inputs: Specs) -> None:
        for name, spec in inputs.items():
            if name not in self.integer_inputs:
                self.require_dtype(name, spec, *FLOATS)

    def require_shape(self, name: str, spec: Spec, *allowed: Shape) -> None:
        if all(differ(shape, spec.shape) for shape in allowed):
            raise ValueError(f"{self.name}: {name} must have shape {_one_of(allowed)}, got {spec.shape}")

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """The call for the fields of a text. A family overrides this to read what earlier releases wrote."""
        return cls(**fields)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def text(self) -> str:
        changed = {f.name: value for f in dataclasses.fields(self) if (value := getattr(self, f.name)) != f.default}
        return json.dumps({"format": FORMAT, "kind": self.kind, **changed}, separators=(",", ":"))


_KINDS: dict[str, type[Family]] = {}


@functools.lru_cache(maxsize=1024)
def family_of(text: str) -> Family:
    """The call whose `text` this is."""
    fields = json.loads(text)
    if fields.pop("format") > FORMAT:
        raise ValueError("this program was saved by a newer cupy_act: upgrade it")
    kind = _KINDS[fields.pop("kind")]
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    return kind.from_fields(fields)


def _one_of(choices: tuple[Any, ...]) -> str:
    *others, last = dict.fromkeys(map(str, choices))
    return f"{', '.join(others)} or {last}" if others else last

"""A value assertion inside a traced program, judged when that program runs."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.common.assertion import Failure, assertions
from faketools._asserts.compare import judge
from faketools._asserts.compare.device_copies import summed
from faketools._asserts.compare.judge import Operand, ValueCheck
from faketools._asserts.compare.rules import Values
from faketools._asserts.compare.traced import device_prefilter, pending
from faketools._jax import tracing
from faketools._jax.patches import runtime_checks
from faketools._jax.tracers import Axes
from faketools._util.frames import frame_text, user_frame
from faketools._util.text import device_names

_serial_numbers = itertools.count()


class TracedCheck:
    """One call of an assertion in a traced program. It keeps no tracer alive.

    Without a lane it raises at once or, if compiled after all, when its program ends.
    """

    def __init__(
        self,
        demand: ValueCheck,
        rows: Mapping[int, Sequence[Any]],
        labels: Sequence[str],
        lane: pending.CallSlot | None,
    ) -> None:
        self._labels, self._lane = labels, lane
        self.after_run = None if lane else pending.raise_strays
        self._number, self._line = next(_serial_numbers), frame_text(user_frame())
        self._inputs: list[Any] = []
        self._rows = {i: list(map(self._slot, row)) for i, row in rows.items()}
        options = dict(demand.options)
        variables = options.pop("custom_message_format_vars", None)
        self._variables = [
            self._slot(x) if isinstance(x, jax.core.Tracer) else x
            for x in (() if variables is None else variables)
        ]
        self._demand = demand._replace(options=options)
        names = tracing.mapped_axes()
        self._replicas = [(n, self._slot(jax.lax.axis_index(n))) for n in names]
        self._witnesses: dict[Any, list[Any]] = {}

    def _slot(self, x: Any) -> Operand:
        """Returns a host operand, or one whose value is its place in the inputs."""
        operand = Operand(x, tuple(range(x.ndim)), x.dtype, x.shape)
        if x.dtype == jax.dtypes.float0:
            return operand._replace(value=np.zeros(x.shape, x.dtype))
        if isinstance(x, np.ndarray):
            return operand._replace(value=x.copy())
        self._inputs.append(summed(x))
        return operand._replace(value=len(self._inputs) - 1)

    def insert(self) -> None:
        inputs, self._inputs = self._inputs, []
        runtime_checks.insert(self, inputs)

    def __repr__(self) -> str:
        return self._demand.name

    def suspects(self, values: Sequence[Any], axes: Sequence[Axes]) -> Any:
        fine = []
        for row in self._rows.values():
            operands = [_filled(x, values, axes) for x in row]
            if all(isinstance(x.value, np.ndarray) for x in operands):
                return jnp.array(True)
            _, layouts, _ = judge.alignment(operands)
            lined_up = [
                x.value.transpose([a for a in layout if a is not None]).reshape(
                    [1 if a is None else x.value.shape[a] for a in layout]
                )
                for x, layout in zip(operands, layouts, strict=True)
            ]
            fine.append(
                jnp.all(device_prefilter.surely_holds(self._demand.rule, lined_up))
            )
        return ~jnp.stack(fine).all()

    def inspect(
        self,
        values: Sequence[Values],
        axes: Sequence[Axes],
        origin: runtime_checks.Origin,
    ) -> None:
        if not assertions.enabled:
            return
        fill = functools.partial(_filled, values=values, axes=axes)
        rows = {i: list(map(fill, row)) for i, row in self._rows.items()}
        replicas = [
            (name, index._replace(value=np.asarray(index.value)))
            for name, index in ((name, fill(slot)) for name, slot in self._replicas)
        ]
        order = tuple(int(index.value.min()) for _, index in replicas)
        options = dict(self._demand.options)
        options["custom_message_format_vars"] = [
            np.array(fill(x).value)[()] if isinstance(x, Operand) else x
            for x in self._variables
        ]
        demand = self._demand._replace(options=options)
        with _subnormals_kept():
            try:
                problems = judge.judge(demand.rule, rows, replicas)
                if not problems:
                    return
                text = str(judge.failure(demand, problems, self._labels))
            except Failure as misuse:
                text = str(misuse)
        key = self, order
        # Each copy reports for itself, so the odd ones are known only in the end.
        witnesses = self._witnesses.setdefault(key, [])
        if origin.device not in witnesses:
            witnesses.append(origin.device)

        def error() -> BaseException:
            seen = self._witnesses.pop(key, witnesses)
            lines = [text, f"Asserted at {self._line}"]
            if len(seen) < origin.copies:
                lines.insert(1, f"Only in the copy on {_named(seen)}")
            return Failure(*lines).of(demand.name, options).error()

        if self._lane is None and origin.device is None:
            raise error()
        ledger = self._lane.ledger if self._lane else pending.strays
        ledger.add(key, (self._number, *order), error)


def _filled(operand: Operand, values: Sequence[Any], axes: Sequence[Axes]) -> Operand:
    if isinstance(operand.value, int):
        return operand._replace(value=values[operand.value], axes=axes[operand.value])
    return operand


def _named(devices: list[Any]) -> str:
    if isinstance(devices[0], int):
        return f"device {', '.join(map(str, sorted(devices)))} of the automatic axes"
    return device_names(sorted(devices, key=lambda device: device.id))


def _float_environment() -> Any:
    saved = ctypes.create_string_buffer(256)
    _C.fegetenv(saved)
    return saved


_C: Any = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")
_NORMAL_FLOATS = _float_environment()


@contextlib.contextmanager
def _subnormals_kept() -> Iterator[None]:
    """XLA may call back with the processor set to treat tiny numbers as zero."""
    before = _float_environment()
    _C.fesetenv(_NORMAL_FLOATS)
    try:
        yield
    finally:
        _C.fesetenv(before)

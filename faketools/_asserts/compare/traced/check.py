"""A value assertion inside a traced program, judged when that program runs."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.common.assertion import Failure, Misuse, assertions
from faketools._asserts.compare import judge
from faketools._asserts.compare.device_copies import Array, summed
from faketools._asserts.compare.judge import Operand, ValueCheck
from faketools._asserts.compare.traced import device_prefilter, pending, runtime_checks
from faketools._jax import tracing
from faketools._jax.tracers import Axes
from faketools._util.frames import frame_text, user_frame
from faketools._util.text import device_names

_serial_numbers = itertools.count()


class _Input(NamedTuple):
    """Stands for the traced value at `position` in the inputs of a check."""

    position: int
    dtype: np.dtype
    shape: tuple[int, ...]
    sharding: object


class TracedCheck:
    """One call of an assertion in a traced program. It keeps no tracer alive.

    Without a slot it raises at once or, if compiled after all, when its program ends.
    """

    def __init__(
        self,
        check: ValueCheck,
        rows: Mapping[int, Sequence[Array]],
        labels: Sequence[str],
        slot: pending.CallSlot | None,
    ) -> None:
        self._labels, self._slot = labels, slot
        self.after_run = None if slot else pending.raise_unowned
        if slot is None:
            pending.expect_unowned()
        self._number = next(_serial_numbers)
        self._line = f"Asserted at {frame_text(user_frame(skip_libraries=True))}"
        self._inputs: list[jax.Array] = []
        self._rows = {i: list(map(self._kept, row)) for i, row in rows.items()}
        options = dict(check.options)
        variables = options.pop("custom_message_format_vars", None)
        self._variables = [
            self._kept(x) if isinstance(x, jax.core.Tracer) else x
            for x in (() if variables is None else cast(Sequence[object], variables))
        ]
        self._check = check._replace(options=options)
        names = tracing.mapped_axes()
        self._replicas = [(n, self._kept(jax.lax.axis_index(n))) for n in names]
        self._failing_devices: dict[object, list[jax.Device]] = {}

    def _kept(self, x: Array) -> Operand | _Input:
        """Keeps a copy of a host value, and makes any other an input."""
        if x.dtype == jax.dtypes.float0:
            return Operand.of(np.zeros(x.shape, x.dtype))
        if isinstance(x, np.ndarray):
            return Operand.of(x.copy())
        self._inputs.append(summed(x))
        return _Input(len(self._inputs) - 1, x.dtype, x.shape, jax.typeof(x).sharding)

    def insert(self) -> None:
        inputs, self._inputs = self._inputs, []
        runtime_checks.insert(self, inputs)

    def __repr__(self) -> str:
        return self._check.name

    def refusal(self, reason: str) -> BaseException:
        problem = Misuse(f"the values cannot be checked: {reason}", self._line)
        return problem.of(self._check.name, self._check.options).error()

    def may_fail(self, values: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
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
                jnp.all(device_prefilter.surely_holds(self._check.rule, lined_up))
            )
        return ~jnp.stack(fine).all()

    def inspect(
        self,
        values: Sequence[Array],
        axes: Sequence[Axes],
        origin: runtime_checks.Origin,
    ) -> None:
        if not assertions.enabled:
            return
        fill = functools.partial(_filled, values=values, axes=axes)
        rows = {i: list(map(fill, row)) for i, row in self._rows.items()}
        replicas = [
            (name, index._replace(value=np.asarray(index.value)))
            for name, index in ((name, fill(kept)) for name, kept in self._replicas)
        ]
        order = tuple(int(index.value.min()) for _, index in replicas)
        options = dict(self._check.options)
        options["custom_message_format_vars"] = [
            np.array(fill(x).value)[()] if isinstance(x, Operand | _Input) else x
            for x in self._variables
        ]
        with _subnormals_kept():
            try:
                problems = judge.judge(self._check.rule, rows, replicas)
                if not problems:
                    return
                text = str(judge.failure(self._check, problems, self._labels))
            except Failure as misuse:
                text = str(misuse)
        key = self, order
        # Each copy reports for itself, so the odd ones are known only in the end.
        devices = self._failing_devices.setdefault(key, [])
        if origin.device not in devices:
            devices.append(origin.device)

        def error() -> BaseException:
            seen = self._failing_devices.pop(key, devices)
            lines = [text, self._line]
            if len(seen) < origin.copies:
                lines.insert(1, f"Only in the copy on {_named(seen)}")
            return Failure(*lines).of(self._check.name, options).error()

        # A check that is not compiled runs in its caller's thread, and that may be
        # long after it was traced, as in the function that `jax.linearize` returns.
        slot = pending.current_slot() if origin.device is None else self._slot
        if slot is None and origin.device is None:
            raise error()
        failures = slot.failures if slot else pending.unowned
        failures.add(key, (self._number, *order), error)


def _filled(
    kept: Operand | _Input, values: Sequence[Array], axes: Sequence[Axes]
) -> Operand:
    if isinstance(kept, Operand):
        return kept
    i = kept.position
    return Operand(values[i], axes[i], kept.dtype, kept.shape, kept.sharding)


def _named(devices: list[jax.Device]) -> str:
    if isinstance(devices[0], int):
        return f"device {', '.join(map(str, sorted(devices)))} of the automatic axes"
    return device_names(sorted(devices, key=lambda device: device.id))


def _float_environment() -> ctypes.Array[ctypes.c_char]:
    saved = ctypes.create_string_buffer(256)
    _C.fegetenv(saved)
    return saved


_C = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")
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

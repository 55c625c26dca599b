"""Computes the values of small one-device programs on the CPU, when they are read.

The CPU compiles the very StableHLO that the pod's compiler was given, unless that calls
the accelerator's own kernels. It happens beneath `jax.jit`, so it counts as no trace or
compilation of the user's.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
import numpy.typing as npt
from jax.core import ShapedArray

from faketools._jax.hooks.devices import make_cpu_client
from faketools._jax.names import private

MAX_ARRAY_BYTES = 2**20
MAX_TEMPORARY_BYTES = 64 * 2**20
# A longer chain of values that wait for one another is computed at once, so that a
# loop neither holds all its inputs nor overflows the stack.
_MAX_WAITING = 64

# Marks the operation that stands for a constant without data.
NO_DATA_MARK = "faketools.no_data"
# Layouts and memory kinds do not change a value, and can abort the CPU's compiler.
_PLACEMENT = re.compile(r'mhlo\.(layout_mode|memory_kind)(?= = ")')
_NOT_FOR_A_CPU = (NO_DATA_MARK, "@LayoutConstraint", "@annotate_device_placement")

Data = npt.NDArray[np.generic]
_Compute = Callable[[list[Data]], list[Data] | None]


class Value:
    """The data of one array: either at hand, or one of the results of a call."""

    def __init__(self, data: Data | None, call: "_Call | None" = None, index: int = 0):
        self._data, self._call, self._index = data, call, index

    @classmethod
    def of(cls, array: object) -> Self:
        return cls(np.array(array))

    @property
    def waiting(self) -> int:
        """How many calls in a row it takes to compute it."""
        return 0 if self._call is None else self._call.waiting

    def get(self) -> Data | None:
        """Returns None if the CPU cannot run a program that it comes from."""
        if (call := self._call) is not None:
            results = call.results()
            self._data, self._call = results[self._index] if results else None, None
        if self._data is not None:
            self._data.flags.writeable = False
        return self._data


class _Call:
    def __init__(self, compute: _Compute, arguments: Sequence[Value]) -> None:
        self._compute, self._arguments = compute, arguments
        self.waiting = 1 + max((each.waiting for each in arguments), default=0)
        self._results: list[Data] | None = None

    def results(self) -> list[Data] | None:
        arguments = self._arguments
        if self.waiting:
            known = [data for each in arguments if (data := each.get()) is not None]
            if len(known) == len(arguments):
                self._results = self._compute(known)
            self.waiting, self._arguments = 0, ()
        return self._results


def lowered_for_cpu(
    module: object, lower: Callable[..., Any], options: dict[str, Any]
) -> object:
    """Lowers a small program with kernels, such as for a QR decomposition, again.

    Returns None if `module` will do, or if the CPU has no such kernels.
    """
    if options.get("num_partitions") != 1 or not all(
        map(is_small, options["in_avals"])
    ):
        return None
    if "custom_call" not in str(module):
        return None
    changes = {
        "backend": _cpu_device().client,
        "platforms": ("cpu",),
        "donated_args": [False] * len(options["in_avals"]),
    }
    try:
        return lower(**options | changes).module
    except Exception:  # Lowering rules raise all kinds, and the pod's did not.
        return None


def is_small(aval: object) -> bool:
    if not isinstance(aval, ShapedArray):
        return False
    size = aval.size * aval.dtype.itemsize  # It is symbolic in some exported programs.
    return isinstance(size, int) and size <= MAX_ARRAY_BYTES


class CpuProgram:
    """A program for one device of the pod, to be run on the CPU instead."""

    def __init__(self, module: object) -> None:
        self._module = module

    def results(self, arguments: Sequence[Value], count: int) -> list[Value]:
        call = _Call(self._run, arguments)
        if call.waiting > _MAX_WAITING:
            call.results()
        return [Value(None, call, index) for index in range(count)]

    @functools.cached_property
    def _executable(self) -> Any:
        text = _PLACEMENT.sub(r"faketools.\1", str(self._module))
        if any(word in text for word in _NOT_FOR_A_CPU):
            return None
        device = _cpu_device()
        options = private.get_compile_options(1, 1)
        try:
            return device.client.compile_and_load(
                text, private.DeviceList((device,)), options
            )
        except jax.errors.JaxRuntimeError:  # It has one of the accelerator's kernels.
            return None

    def _run(self, arguments: list[Data]) -> list[Data] | None:
        if self._executable is None:
            return None
        device = _cpu_device()
        sharding = jax.sharding.make_single_device_sharding(device)
        put = private.batched_device_put
        with jax.transfer_guard("allow"), jax.enable_x64(True):
            # Copies, since the program may overwrite what was donated to it.
            inputs = [
                put(ShapedArray(x.shape, x.dtype), sharding, [x.copy()], [device])
                for x in arguments
            ]
            results = self._executable.execute_sharded(inputs)
            shards = results.disassemble_into_single_device_arrays()
            read = (
                shard._single_device_array_to_np_array_did_copy for [shard] in shards
            )
            return [np.array(to_numpy()[0]) for to_numpy in read]


@functools.cache
def _cpu_device() -> jax.Device:
    return make_cpu_client(1).devices()[0]

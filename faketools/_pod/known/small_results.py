"""Computes on the CPU those results of a pod's program that are small and can be known.

It compiles beneath `jax.jit`, so that it counts as no compilation of the user's.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Sharding
from jax.typing import ArrayLike

from faketools._jax import jaxprs, meshes
from faketools._jax.hooks.devices import make_cpu_client
from faketools._jax.names import private
from faketools._jax.releases import single_device_sharding
from faketools._jax.types import Aval, Jaxpr
from faketools._pod.known import made_up, slicing, values
from faketools._pod.known.values import Data, DryArray, Value
from faketools._replicas.stacked import whole_program
from faketools._util.prng_keys import is_key, is_key_dtype

_Run = Callable[[Mapping[int, Data]], dict[int, Data]]


class _Budget:
    """Keeps a dry run from computing a long simulation whose arrays are all small."""

    spent = 0

    def spend(self, operations: int, size: float) -> None:
        self.spent += operations
        if self.spent > slicing.MAX_OPERATIONS:
            raise OverflowError("This is too much to compute in a dry run.")


class SmallResults:
    """The `Recipe` of one program. Its arguments leave out hoisted constants."""

    def __init__(self, jaxpr: Jaxpr, platform: str) -> None:
        self._avals, self._platform = jaxpr.in_avals, platform
        self._has_x64 = bool(jax.config.jax_enable_x64)
        self._budget = _Budget()
        scope = slicing.Scope(platform, _constant, self._budget.spend)
        self._body = slicing.Body(jaxpr, scope)
        self._arguments = {
            index: slicing.operands_for(self._body, [index])
            for index, aval in enumerate(jaxpr.out_avals)
            if values.is_small(aval)
            and not self._body.needs[index] & slicing.UNKNOWABLE
        }
        self._runs: dict[tuple[int, ...], _Run | None] = {}

    def of_call(
        self, arguments: Sequence[DryArray], shardings: Sequence[Sharding]
    ) -> dict[int, Value]:
        """Returns the values of those results that depend only on known arguments."""
        arguments = arguments[len(arguments) - len(self._avals) :]
        known = {i: x.value for i, x in enumerate(arguments) if x.value is not None}
        is_local = {}
        for index, needed in self._arguments.items():
            if not all(each in known for each in needed):
                continue
            local = [arguments[each] for each in needed if known[each].is_local]
            if not local or self._stays_on_its_device(index, local, shardings[index]):
                is_local[index] = bool(local)
        used = {i: known[i] for index in is_local for i in self._arguments[index]}
        return values.results_of(self, used, is_local)

    def _stays_on_its_device(
        self, result: int, sources: Sequence[DryArray], sharding: Sharding
    ) -> bool:
        """Then this host's shards of it do not depend on other hosts', as in pmap."""
        return not self._body.needs[result] & slicing.OTHER_DEVICES and all(
            x.sharding == sharding and sharding.shard_shape(x.shape)[1:] == x.shape[1:]
            for x in sources
        )

    def arguments_for(self, result: int) -> list[int]:
        return self._arguments[result]

    def compute(
        self, arguments: Mapping[int, Data], wanted: tuple[int, ...]
    ) -> dict[int, Data]:
        if wanted not in self._runs:
            self._runs[wanted] = None
            # Rules for tracing and lowering raise all kinds where a CPU has no way.
            with contextlib.suppress(Exception):
                self._runs[wanted] = self._compiled(wanted)
        if run := self._runs[wanted]:
            results = run(arguments)
            if float(results.pop(slicing.EFFORT).max()) <= 1:
                return results
        alone = [self.compute(arguments, (i,)) for i in wanted if len(wanted) > 1]
        return {index: data for each in alone for index, data in each.items()}

    def _compiled(self, wanted: tuple[int, ...]) -> _Run:
        self._budget.spent = 0
        taken = slicing.operands_for(self._body, wanted)
        avals = [self._avals[each] for each in taken]

        def part(*operands: jax.Array) -> list[ArrayLike]:
            results = self._body.apply(dict(zip(taken, operands, strict=True)), wanted)
            return [*(results[each] for each in wanted), results.get(slicing.EFFORT, 0)]

        def on_one_device(*stored: jax.Array) -> dict[int, jax.Array]:
            jaxpr, captured = jaxprs.trace(part, avals)
            given = [*captured, *map(_typed, stored, avals)]
            inputs = list(map(whole_program.unfolded, given, jaxpr.in_avals))
            *results, effort = whole_program.evaluate(jaxpr, inputs, self._platform)
            return {slicing.EFFORT: effort.array} | {
                index: jax.random.key_data(x.array) if is_key(x.array) else x.array
                for index, x in zip(wanted, results, strict=True)
                if not x.axes  # Otherwise devices may hold different copies of it.
            }

        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
            for x in map(private.physical_aval, avals)
        ]
        device = _cpu_device()
        with (
            meshes.no_mesh(),
            jax.default_device(device),
            jax.enable_x64(self._has_x64),
            jax.disable_jit(False),
            jax.no_tracing(False),
        ):
            lowered = jax.jit(on_one_device, keep_unused=True).trace(*shapes).lower()
        run = _loaded(lowered, device)
        found = sorted(lowered.out_info)
        return lambda arguments: dict(
            zip(found, run([arguments[each] for each in taken]), strict=True)
        )


def _typed(stored: jax.Array, aval: Aval) -> jax.Array:
    dtype = meshes.of_array(aval).dtype
    return (
        jax.random.wrap_key_data(stored, dtype=dtype) if is_key_dtype(dtype) else stored
    )


def _constant(constant: object, aval: Aval) -> slicing.Constant | None:
    """Keeps only the value of a pod's array, which must be free to be dropped."""
    array = getattr(constant, "_base_array", constant)
    if made_up.is_made_up(array):
        return None
    if isinstance(array, np.ndarray):  # The caller may overwrite it before it is read.
        return functools.partial(_read, Value(np.array(array)), aval)
    if not isinstance(array, DryArray):
        return lambda: cast(jax.Array, constant)
    if (value := array.value) is None or value.is_local:
        return None
    return functools.partial(_read, value, aval)


def _read(value: Value, aval: Aval) -> jax.Array:
    weak_type = meshes.of_array(aval).weak_type
    return _typed(private.convert_element_type(value.get(), weak_type=weak_type), aval)


def _loaded(
    lowered: jax.stages.Lowered, device: jax.Device
) -> Callable[[list[Data]], list[Data]]:
    executable = device.client.compile_and_load(
        lowered.compiler_ir(),
        private.DeviceList((device,)),
        private.get_compile_options(1, 1),
    )
    constants = [np.asarray(each) for each in lowered._lowering.const_args]
    sharding = single_device_sharding(device)

    def run(arguments: list[Data]) -> list[Data]:
        put = private.batched_device_put
        with jax.transfer_guard("allow"), jax.enable_x64(True):
            inputs = [
                put(ShapedArray(x.shape, x.dtype), sharding, [x], [device])
                for x in (*constants, *arguments)
            ]
            results = executable.execute_sharded(inputs)
            shards = results.disassemble_into_single_device_arrays()
            # `np.array(shard)` would count as a read by the user's program.
            read = (x._single_device_array_to_np_array_did_copy for [x] in shards)
            return [np.array(to_numpy()[0]) for to_numpy in read]

    return run


@functools.cache
def _cpu_device() -> jax.Device:
    return make_cpu_client(1).devices()[0]

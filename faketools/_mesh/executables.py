"""Compiles the folded form of a program, and gives it the real one's shardings."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from faketools._hardware.devices import any_stand_in, real_device
from faketools._jax.compiled.types import (
    CompileOptions,
    LoadedExecutable,
)
from faketools._jax.hooks.compiling import Compilation, Compile, on_compile
from faketools._jax.hooks.patch import wrapped
from faketools._jax.lookup import arguments_by_name
from faketools._jax.names import Names, private
from faketools._mesh import accelerator, propagation
from faketools._mesh.lowering import (
    Folded,
    Program,
    SpreadValues,
    program_of,
)


class Variant(NamedTuple):
    folded: Folded
    executable: LoadedExecutable


@dataclasses.dataclass(eq=False)
class FoldedExecutable:
    """An executable for one device, which tells JAX the shardings of one for many."""

    # None if the program is for a single stand-in, and so needed no folding.
    program: Program | None
    plain: Variant
    compile: Callable[[Folded], Variant]
    signature: propagation.Signature
    # For each result, whether the compiler chooses its sharding.
    chosen: Sequence[bool]
    # Whether `signature` may differ from the compiler's choice.
    is_guess: bool
    variants: dict[SpreadValues, Variant] = dataclasses.field(default_factory=dict)

    def variant(self, spread: SpreadValues) -> Variant | None:
        """Returns what runs when these arguments are spread, if that can be built."""
        if not spread:
            return self.plain
        is_new = spread not in self.variants
        if is_new and self.program and (folded := self.program.refold(spread)):
            self.variants[spread] = self.compile(folded)
        return self.variants.get(spread)

    def __getattr__(self, name: str) -> object:
        return getattr(self.plain.executable, name)

    def __reduce__(self) -> str:
        raise TypeError(
            "A program that was compiled under fake_mesh cannot be serialized, since "
            "it runs on one device. Use fake_devices or fake_pod."
        )

    def get_parameter_shardings(self) -> list[object]:
        return [each.to_proto() for each in self.signature.arguments]

    def get_output_shardings(self) -> list[object]:
        return [each.to_proto() for each in self.signature.results]

    def get_output_layouts(self) -> Sequence[object]:
        return self._without_extra(self.plain.executable.get_output_layouts())

    def get_output_memory_kinds(self) -> list[Sequence[object]]:
        kinds = self.plain.executable.get_output_memory_kinds()
        return [self._without_extra(each) for each in kinds]

    def _without_extra(self, results: Sequence[object]) -> Sequence[object]:
        return results[: len(results) - len(self.plain.folded.extra_avals)]


@contextlib.contextmanager
def compiling_folded() -> Iterator[None]:
    with (
        wrapped(Names.get_compile_options, _options),
        on_compile(_compile, runtime=True),
    ):
        yield


def _options(
    original: Callable[..., CompileOptions], *args: object, **kwargs: object
) -> CompileOptions:
    """jaxlib cannot number a `DeviceList` that holds stand-ins."""
    given = arguments_by_name(original, args, kwargs)
    devices: Any = given.get("device_assignment")
    is_list = isinstance(devices, private.DeviceList)
    if is_list and any_stand_in(devices):
        ids = np.array([device.id for device in devices])
        given["device_assignment"] = ids.reshape(given["num_replicas"], -1)
    return original(**given)


def _compile(compile: Compile, asked: Compilation) -> object:
    module, options, device_list = asked.module, asked.options, asked.devices
    program = program_of(module)
    if program is None and not any_stand_in(device_list):
        return compile(asked)
    if program is None and len(device_list) > 1:
        raise NotImplementedError(
            "fake_mesh can only compile what was lowered under it, for its CPU "
            "devices and with constant shapes. Use fake_devices."
        )
    build = options.executable_build_options
    for_arguments = build.allow_spmd_sharding_propagation_to_parameters
    for_results = build.allow_spmd_sharding_propagation_to_output
    is_open = len(device_list) > 1 and any((*for_arguments, *for_results))
    signature = propagation.propagate(module) if is_open else None

    device = real_device(device_list[0])
    accelerator.drop_own_options(options, device.platform)
    options.num_partitions = 1
    options.device_assignment = private.DeviceAssignment.create(np.array([[device.id]]))
    build.allow_spmd_sharding_propagation_to_parameters = [False]
    build.allow_spmd_sharding_propagation_to_output = [False]

    # JAX keeps an executable while its module lives, so it must not hold that.
    client, unfolded = asked.client, Folded(module, asked.callbacks)

    def for_one_device(folded: Folded) -> Variant:
        assert folded.module is not None
        executable = compile(
            Compilation(client, folded.module, options, (device,), folded.callbacks)
        )
        return Variant(folded._replace(module=None), executable)

    return FoldedExecutable(
        program,
        for_one_device(program.folded if program else unfolded),
        for_one_device,
        signature or propagation.declared(module),
        chosen=[is_open and each for each in for_results],
        is_guess=is_open and not (signature and program and program.uses_shardy),
    )

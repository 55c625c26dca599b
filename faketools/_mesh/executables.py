"""Compiles the folded form of a program, and gives it the real one's shardings."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from faketools._hardware import compile_options
from faketools._hardware.devices import any_stand_in, real_device
from faketools._jax.compiled.types import (
    LoadedExecutable,
    Module,
)
from faketools._jax.hooks.compiling import Compilation, Compile, on_compile
from faketools._jax.names import private
from faketools._mesh import accelerator
from faketools._mesh.lowering import (
    Folded,
    Program,
    SpreadValues,
    program_of,
)
from faketools._mesh.partitioning.decisions import Decisions


class Variant(NamedTuple):
    folded: Folded
    executable: LoadedExecutable
    # The arguments that real devices would take, and that `executable` leaves.
    to_delete: frozenset[int] = frozenset()


# What an executable is asked about the program, as opposed to running it.
_ANALYSES = frozenset(
    {"cost_analysis", "get_compiled_memory_stats", "get_hlo_text", "hlo_modules"}
)
_NOT_SERIALIZABLE = (
    "A program that was compiled under fake_mesh cannot be serialized or moved, since "
    "it runs on one device. Use fake_devices or fake_pod."
)


@dataclasses.dataclass(eq=False)
class FoldedExecutable:
    """Runs a program on one device, and describes the one for many."""

    program: Program
    plain: Variant
    compile: Callable[[Folded], Variant]
    decisions: Decisions
    # For each result, whether the compiler chooses its sharding.
    chosen: Sequence[bool]
    variants: dict[SpreadValues, Variant] = dataclasses.field(default_factory=dict)
    # Whether the last call did what jit's fast path, which is C++, would leave out.
    needed_python: bool = False

    def variant(self, spread: SpreadValues) -> Variant:
        """Returns what runs when these arguments are spread."""
        if not spread:
            return self.plain
        if spread not in self.variants:
            self.variants[spread] = self.compile(self.program.refold(spread))
        return self.variants[spread]

    @property
    def stands_in_for(self) -> str:
        """As for a `Partitioned`: the figures are the CPU compiler's, for this."""
        return self.program.platform

    def __getattr__(self, name: str) -> object:
        is_analysis = name in _ANALYSES
        return getattr(
            self.decisions.program if is_analysis else self.plain.executable, name
        )

    def __reduce__(self) -> str:
        raise TypeError(_NOT_SERIALIZABLE)

    def serialize(self) -> bytes:
        raise ValueError(_NOT_SERIALIZABLE)

    def get_parameter_shardings(self) -> Sequence[object]:
        return self.decisions.arguments

    def get_output_shardings(self) -> Sequence[object]:
        return self.decisions.results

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
        compile_options.taking_stand_ins(),
        on_compile(_compile, runtime=True),
    ):
        yield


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
    # A program for a single stand-in needs no folding, and is never folded again.
    unfolded = Folded(module, asked.callbacks)
    source = program or Program(unfolded, lambda _: Folded(None, ()), None, "cpu")
    decisions = Decisions(module, options, source.platform)
    if source.host_calls:
        source.host_calls.mixes_copies = lambda: decisions.adds_a_collective
    build = options.executable_build_options
    chosen = list(build.allow_spmd_sharding_propagation_to_output)

    client, device = asked.client, real_device(device_list[0])
    accelerator.drop_own_options(options, device.platform)
    options.num_partitions = 1
    options.device_assignment = private.DeviceAssignment.create(np.array([[device.id]]))
    build.allow_spmd_sharding_propagation_to_parameters = [False]
    build.allow_spmd_sharding_propagation_to_output = [False]
    is_sharded = len(device_list) > 1

    def for_one_device(folded: Folded) -> Variant:
        assert folded.module is not None
        to_delete = frozenset[int]()
        if is_sharded:
            to_delete = decisions.donated - _donate_only(
                decisions.donated, folded.module
            )
        executable = compile(
            Compilation(client, folded.module, options, (device,), folded.callbacks)
        )
        return Variant(folded._replace(module=None), executable, to_delete)

    has_changed = source.listeners and source.listeners.heard_rules
    plain = for_one_device(source.refold(()) if has_changed else source.folded)
    # JAX keeps an executable while its module lives, so it must not hold that.
    source = source._replace(folded=plain.folded)
    return FoldedExecutable(source, plain, for_one_device, decisions, chosen)


def _donate_only(allowed: frozenset[int], module: Module) -> set[int]:
    """JAX has paired whole arrays, where real devices pair shards.

    Returns the arguments among `allowed` that the module takes.
    """
    ir, taken = private.ir, set()
    with module.context:
        main = ir.SymbolTable(module.operation)["main"]
        if "arg_attrs" not in main.attributes:
            return set()
        arguments = [{a.name: a.attr for a in x} for x in main.attributes["arg_attrs"]]
        for index, attributes in enumerate(arguments):
            attributes.pop("jax.buffer_donor", None)
            if index not in allowed:
                attributes.pop("tf.aliasing_output", None)
            if "tf.aliasing_output" in attributes:
                taken.add(index)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(
            list(map(ir.DictAttr.get, arguments))
        )
    return taken

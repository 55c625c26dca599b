"""The partitioner's decisions that a call shows: shardings, donation and refusals."""

import functools
import re
from collections.abc import Callable, Sequence

from faketools._hardware import opaque, partitioner
from faketools._hardware.partitioner import Partitioned
from faketools._jax.compiled.types import CompileOptions, Module
from faketools._jax.releases import TAKES_EVERY_DONOR
from faketools._mesh.partitioning import exchanges, propagation, rematerialization

# In a module's text: a mesh axis in use, or something else that is left to XLA.
_WORK_FOR_THE_PARTITIONER = re.compile(
    r'\{"|device_ids=|@CustomSPMD|@InspectSharding|mhlo\.sharding|jax\.buffer_donor'
)
# An entry of `input_output_alias`: `{result}: (parameter, {}, may-alias)`.
_ALIAS = re.compile(r"\((\d+), \{\}, (?:may|must)-alias\)")


class Decisions:
    """Partitions a program at once, unless there is nothing to decide.

    Attributes:
        arguments: XLA's `OpSharding` of each argument.
        results: The same for each result.
        donated: The arguments whose buffers a call takes.
        refusal: Why this JAX cannot partition the program, if so.
        is_guess: Whether the shardings may differ from the compiler's choice.
    """

    arguments: Sequence[object]
    results: Sequence[object]

    def __init__(self, module: Module, options: CompileOptions, platform: str) -> None:
        count = options.num_partitions
        self.refusal, self.is_guess = partitioner.refusal(count), False
        self._is_split = count > 1 and bool(
            _WORK_FOR_THE_PARTITIONER.search(opaque.text_of(module))
        )
        self._partition: Callable[[], Partitioned]
        if self._is_split and not self.refusal:
            with rematerialization.logged() as log:
                done = partitioner.partition(module, options, platform)
            rematerialization.warn(log, done)
            self._partition = lambda: done
            self.arguments = done.get_parameter_shardings()
            self.results = done.get_output_shardings()
            self.donated = _donated(done, module)
            return
        # JAX keeps an executable while its module lives, so this must not hold that.
        self._partition = functools.partial(
            partitioner.partition, opaque.copy_of(module), _copy_of(options), platform
        )
        build = options.executable_build_options
        is_open = self._is_split and (
            any(build.allow_spmd_sharding_propagation_to_parameters)
            or any(build.allow_spmd_sharding_propagation_to_output)
        )
        signature = propagation.propagate(module) if is_open else None
        self.is_guess = is_open and not (
            signature and build.use_shardy_partitioner and propagation.is_sure(module)
        )
        signature = signature or propagation.declared(module)
        self.arguments = [each.to_proto() for each in signature.arguments]
        self.results = [each.to_proto() for each in signature.results]
        self.donated = propagation.donated(module, signature)

    @functools.cached_property
    def program(self) -> Partitioned:
        """One device's share. It raises `UnsupportedJaxError` if there is a refusal."""
        return self._partition()

    @functools.cached_property
    def exchanged(self) -> Callable[[int], bool]:
        """Whether a result may depend on a collective that the partitioner added."""
        if not self._is_split or self.refusal:
            is_split = self._is_split
            return lambda _: is_split
        return exchanges.results_after(self.program.get_hlo_text()).__contains__

    @functools.cached_property
    def adds_a_collective(self) -> bool:
        if not self._is_split or self.refusal:
            return self._is_split
        return exchanges.has_any(self.program.get_hlo_text())


def _donated(program: Partitioned, module: Module) -> frozenset[int]:
    if TAKES_EVERY_DONOR:
        return propagation.donated(module, propagation.declared(module))
    stats = program.get_compiled_memory_stats()
    if not (stats.alias_size_in_bytes or stats.host_alias_size_in_bytes):
        return frozenset()
    header = program.hlo_modules()[0].to_string().partition("\n")[0]
    return frozenset(map(int, _ALIAS.findall(header)))


def _copy_of(options: CompileOptions) -> CompileOptions:
    return type(options).ParseFromString(options.SerializeAsString())

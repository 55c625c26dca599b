"""Lowers a program twice: as JAX would for real devices, and folded onto one."""

import contextlib
import dataclasses
import enum
import functools
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from faketools._errors import UnsupportedJaxError
from faketools._hardware import partitioner
from faketools._hardware.devices import hardware_of, only_lowers
from faketools._jax import jaxprs, meshes
from faketools._jax.compiled.types import LoweringResult, Module
from faketools._jax.hooks.lowering import Rules, on_lowering, overriding
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._jax.releases import single_device_sharding
from faketools._jax.types import Aval, Jaxpr, LoweringRuleContext
from faketools._mesh import accelerator
from faketools._mesh.array import Axes
from faketools._mesh.partitioning import callbacks
from faketools._replicas.stacked.whole_program import HOST_CALLS

# JAX cannot lower these for a CPU. The engine runs them, so a placeholder will do.
_NOT_FOR_CPUS = (
    "pbroadcast",
    "pbroadcast_dynamic",
    "pbroadcast_start",
    "precv",
    "psend",
)
_CALLS_BACK = re.compile("@CustomSPMDPartitioning|@InspectSharding")

# Options of a lowering with an entry for each value, and what an added value gets.
_FOR_EACH_ARGUMENT = {
    "arg_names": "",
    "arg_shardings": None,
    "donated_args": False,
    "in_layouts": None,
    "input_output_aliases": None,
    "replicated_args": False,
}
_FOR_EACH_RESULT = {
    "out_layouts": None,
    "propagated_out_mem_kinds": None,
    "result_names": "",
    "result_shardings": None,
}


class Spread(NamedTuple):
    """A value of which devices may hold different copies, or different parts."""

    axes: Axes
    # The whole value for each coordinate on `axes`. Of keys, it has their data.
    by_device: jax.Array


class Doubt(enum.Enum):
    """Which results may differ from those of real devices, if copies differ in fact."""

    NONE = enum.auto()
    # Copies were computed with where the partitioner, not the user, splits the work.
    EXCHANGED = enum.auto()
    # Copies went to another mesh, and only the first was kept.
    ALL = enum.auto()


class Results(NamedTuple):
    wholes: list[jax.Array]
    # By index of result. The flag says whether devices differ in fact.
    spreads: dict[int, tuple[Spread, jax.Array]]
    doubt: Doubt
    # Whether any copies differ in fact. It is left out if there is no doubt.
    has_drifted: jax.Array | None


# Applies a jaxpr to whole arrays, some of which (by index) are spread.
Fold = Callable[..., Results]
# Which arguments or results are spread, by index, and over what.
SpreadValues = tuple[tuple[int, Axes], ...]


class Folded(NamedTuple):
    """What is compiled in place of a program.

    After the program's arguments it takes `by_device` of those that are spread. After
    its results it gives `by_device` and the flag of each in `spread_results`, and then
    `has_drifted` if there is a doubt.
    """

    module: Module | None
    callbacks: Sequence[object]
    keepalive: object = None
    spread_results: SpreadValues = ()
    extra_avals: Sequence[Aval] = ()
    doubt: Doubt = Doubt.NONE


@dataclasses.dataclass(eq=False)
class HostCalls:
    """Judges the callbacks and assertions of a program that is given drifted copies."""

    # A partitioned callback should get each device's own copy, and would get the first.
    is_partitioned: bool
    # Whether the partitioner has added a collective. It is set by compiling.
    mixes_copies: Callable[[], bool] = lambda: True

    def are_misled(self, were_computed_with: bool) -> bool:
        return self.is_partitioned or (were_computed_with and self.mixes_copies())


class Program(NamedTuple):
    folded: Folded
    # Folds again, for spread arguments or with what the partitioner has said.
    refold: Callable[[SpreadValues], Folded]
    listeners: callbacks.Listeners | None
    # The platform whose operations the real module has.
    platform: str
    # None if the program has no callback or assertion.
    host_calls: HostCalls | None = None


_programs: weakref.WeakKeyDictionary[Module, Program] = weakref.WeakKeyDictionary()


def program_of(module: Module) -> Program | None:
    """Takes the MLIR module that real devices would get."""
    return _programs.get(module)


@contextlib.contextmanager
def lowering_folded(fold: Fold) -> Iterator[None]:
    with (
        on_lowering(functools.partial(_lower, fold), runtime=True),
        wrapped(Names.emit_python_callback, _emit_callback),
    ):
        yield


def _emit_callback(
    original: Callable[..., object],
    context: LoweringRuleContext,
    callback: Callable[..., object],
    *args: object,
    **options: object,
) -> object:
    """One device may call back on the caller's thread, where a mesh may be set."""

    def as_on_a_device_thread(*operands: object) -> object:
        with meshes.no_mesh():
            return callback(*operands)

    is_ours = hardware_of(context.module_context.backend) is not None
    return original(
        context, as_on_a_device_thread if is_ours else callback, *args, **options
    )


def _lower(
    fold: Fold,
    original: Callable[..., LoweringResult],
    name: str,
    jaxpr: Jaxpr,
    /,
    **options: Any,
) -> LoweringResult:
    hardware = hardware_of(options["backend"])
    platform = hardware.lowering_platform if hardware else ""
    if (
        tuple(options["platforms"]) != (platform,)
        or options["lowering_parameters"].for_export
        or only_lowers()
        # Anything else is a custom_partitioning's rule, lowered for the partitioner.
        or not isinstance(options["axis_context"], private.ShardingContext)
    ):
        return original(name, jaxpr, **options)
    count = options.get("num_partitions", 1)
    primitives = {each.primitive.name for each in jaxprs.equations(jaxpr)}
    needs_folding = count > 1 or "shard_map" in primitives
    if platform == "cpu" and not needs_folding:
        return original(name, jaxpr, **options)
    listeners = callbacks.Listeners(jaxpr) if callbacks.first_in(jaxpr) else None
    refusal = partitioner.refusal(count)
    with _shardy_on() if refusal else contextlib.nullcontext():
        rules = _placeholders() if platform == "cpu" else ()
        real = original(
            name,
            listeners.jaxpr if listeners else jaxpr,
            **overriding(_with_devices(options) if listeners else options, rules),
        )
    if listeners and refusal and _CALLS_BACK.search(str(real.module)):
        raise UnsupportedJaxError(
            "custom_partitioning, inspect_array_sharding and partitioned callbacks "
            f"need the partitioner. {refusal}."
        )
    if platform != "cpu":
        if "call_exported" in primitives:
            accelerator.refuse_unrounded_exports(real.module)
        rules = accelerator.lowering_rules(platform)
        options = {**overriding(options, rules), "platforms": ("cpu",)}
    # JAX keeps the module while the jaxpr lives, so to hold that would keep both.
    twin = callbacks.with_equations(jaxpr, jaxpr.eqns)

    host_calls = HostCalls(bool(listeners and listeners.has_partitioned_callback))

    def fold_for(spread: SpreadValues) -> Folded:
        source = listeners.for_folding() if listeners else twin
        if not needs_folding:
            with _no_warning_on_donation(options["donated_args"]):
                lowered = original(name, source, **options)
            return Folded(lowered.module, lowered.host_callbacks, lowered.keepalive)
        folding = functools.partial(
            fold, platform=platform, misleads=host_calls.are_misled
        )
        on_one, spread_results, doubt = _trace(folding, source, options, spread)
        with meshes.no_mesh(), _no_warning_on_donation(options["donated_args"]):
            lowered = original(name, on_one, **_for_one_device(on_one, options))
        return Folded(
            lowered.module,
            lowered.host_callbacks,
            lowered.keepalive,
            spread_results,
            on_one.out_avals[len(source.out_avals) :],
            doubt,
        )

    folded = fold_for(())
    # These collectives are a GPU's, whatever the devices say.
    is_foreign = platform == "cpu" and primitives & {
        *_NOT_FOR_CPUS,
        "ragged_all_to_all",
    }
    _programs[real.module] = Program(
        folded,
        fold_for,
        listeners,
        "cuda" if is_foreign else platform,
        host_calls if primitives & HOST_CALLS else None,
    )
    return real._replace(host_callbacks=list(folded.callbacks))


def _with_devices(options: dict[str, Any]) -> dict[str, Any]:
    """To inspect a sharding takes devices. For a partitioned callback, any will do."""
    context = options["axis_context"]
    if context.device_assignment is not None:
        return options
    devices = tuple(options["backend"].devices()[: context.num_devices])
    context = dataclasses.replace(context, device_assignment=devices)
    return {**options, "axis_context": context}


@contextlib.contextmanager
def _no_warning_on_donation(donated: Sequence[bool]) -> Iterator[None]:
    """The real lowering has said which donations real devices could not use."""
    if not any(donated):
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield


@contextlib.contextmanager
def _shardy_on() -> Iterator[None]:
    """Without the partitioner, only Shardy's shardings can be read and propagated."""
    is_on = getattr(jax.config, "jax_use_shardy_partitioner", True)
    with contextlib.nullcontext() if is_on else private.use_shardy_partitioner(True):
        yield


def _placeholders() -> Rules:
    found = (Names.collectives.member(f"{name}_p") for name in _NOT_FOR_CPUS)
    return tuple((each.value, _placeholder) for each in found if each.exists)


def _placeholder(
    context: LoweringRuleContext, *operands: object, **_: object
) -> object:
    to_type = functools.partial(private.aval_to_ir_type, context.module_context)
    if context.tokens_in.effects():
        context.set_tokens_out(context.tokens_in)
    return private.custom_call(
        f"collective_{context.primitive}",
        result_types=[to_type(aval) for aval in context.avals_out],
        operands=operands,
    ).results


def _trace(
    fold: Fold, jaxpr: Jaxpr, options: dict[str, Any], spread: SpreadValues
) -> tuple[Jaxpr, SpreadValues, Doubt]:
    avals = [_without_mesh(aval) for aval in options["in_avals"]]
    # Hoisted constants come first. They stay arguments, though they are not read.
    first, count = options["num_const_args"], len(avals)
    for index, axes in spread:
        data = private.physical_aval(avals[index])
        avals.append(meshes.retyped(data, (*(axis[2] for axis in axes), *data.shape)))
    spread_results, doubt = [], Doubt.NONE

    def on_one_device(*args: jax.Array) -> list[jax.Array]:
        nonlocal doubt
        pairs = zip(spread, args[count:], strict=True)
        spreads = {i - first: Spread(axes, by_device) for (i, axes), by_device in pairs}
        wholes, results, doubt, has_drifted = fold(jaxpr, args[first:count], spreads)
        for index, ((axes, by_device), differs) in results.items():
            spread_results.append((index, axes))
            wholes += [by_device, differs]
        return wholes if has_drifted is None else [*wholes, has_drifted]

    debug_info = jaxpr.jaxpr.debug_info.with_unknown_names()
    function = private.wrap_init(on_one_device, debug_info=debug_info)
    trace = private.trace_to_jaxpr_dynamic
    with meshes.no_mesh():
        traced, _, constants = trace(function, avals, lower=True)
    return type(jaxpr)(traced, constants), tuple(spread_results), doubt


def _without_mesh(aval: Aval) -> Aval:
    if isinstance(aval, jax.core.ShapedArray):
        return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)
    return aval


def _for_one_device(jaxpr: Jaxpr, options: dict[str, Any]) -> dict[str, object]:
    device = options["backend"].devices()[0]
    changed = {
        **options,
        "num_const_args": 0,
        "num_partitions": 1,
        "in_avals": jaxpr.in_avals,
        "axis_context": private.ShardingContext(1, (device,)),
        "lowering_parameters": dataclasses.replace(
            options["lowering_parameters"], hoist_constants_as_args=False
        ),
    }
    if not options["all_default_mem_kind"]:
        # On one device JAX may pair buffers in different memories, and XLA aborts.
        changed["donated_args"] = [False] * len(options["donated_args"])
    if "out_avals" in options:
        changed["out_avals"] = jaxpr.out_avals
    for name in ("arg_shardings", "result_shardings"):
        changed[name] = [
            None
            if each is None or options["all_default_mem_kind"]
            else single_device_sharding(device, memory_kind=each.memory_kind)
            for each in options[name]
        ]
    for defaults, avals in (
        (_FOR_EACH_ARGUMENT, jaxpr.in_avals),
        (_FOR_EACH_RESULT, jaxpr.out_avals),
    ):
        for name, default in defaults.items():
            if (given := changed[name]) is not None:
                changed[name] = (*given, *[default] * (len(avals) - len(given)))
    return changed

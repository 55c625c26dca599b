"""Steps in each time this process starts a program that spans several hosts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from faketools._asserts.compare import device_copies
from faketools._asserts.placement.digests import array_digest
from faketools._jax.hooks.launching import on_load
from faketools._jax.hooks.patch import wrapped
from faketools._jax.hooks.settings import no_tracing_off_the_fast_path
from faketools._jax.names import Names
from faketools._jax.releases import HOSTS_MEET_BY_FINGERPRINT
from faketools._util.text import describe

Start = Callable[..., Sequence[object]]
"""Takes a program's flat arguments, and returns its flat results."""


@dataclasses.dataclass(frozen=True)
class Executable:
    """A compiled program whose devices belong to this host and others.

    Attributes:
        devices: In the order that the program numbers them.
        inputs: The type and the sharding of each argument that it uses.
        used: The positions of those among the arguments that it is given.
        constants: What it closes over, if JAX keeps that out of the text.
        stablehlo: Its text without and with source locations. None if that was not
            asked for, or if it was deserialized and so never lowered here.
        hlo: The compiler's output.
        fingerprint: Covers the whole program, down to the lines that it was traced
            from. None unless hosts with two fingerprints would wait for ever.
    """

    name: str
    devices: tuple[jax.Device, ...]
    inputs: list[tuple[object, jax.sharding.Sharding]]
    outputs: list[tuple[object, jax.sharding.Sharding]]
    used: frozenset[int]
    constants: Sequence[str]
    stablehlo: tuple[str, str] | None
    hlo: str
    fingerprint: bytes | None

    @property
    def has_collectives(self) -> bool:
        return "replica_groups=" in self.hlo or "source_target_pairs=" in self.hlo


@contextlib.contextmanager
def starts_replaced(
    replace: Callable[[Executable, Start], Start], *, with_text: bool
) -> Iterator[None]:
    """Lets `replace` choose what is called in order to start each such program.

    A program that is given another function leaves jit's fast path, which would
    start it without running any Python.
    """

    def build(
        original: Callable[[object], Start],
        unloaded: Any,
        text: tuple[str, str] | None = None,
        constants: Sequence[str] = (),
    ) -> Start:
        start, devices = original(unloaded), tuple(unloaded.device_list)
        if not _spans_hosts(devices):
            return start
        executable = Executable(
            unloaded.name,
            devices,
            list(zip(unloaded.input_avals, unloaded.input_shardings, strict=False)),
            list(zip(unloaded.output_avals, unloaded.output_shardings, strict=False)),
            frozenset(unloaded.kept_var_idx),
            constants,
            text,
            unloaded.xla_executable.get_hlo_text(),
            unloaded.xla_executable.fingerprint if HOSTS_MEET_BY_FINGERPRINT else None,
        )
        return replace(executable, start)

    with contextlib.ExitStack() as stack:
        stack.enter_context(on_load(build))
        stack.enter_context(no_tracing_off_the_fast_path())
        if with_text:
            stack.enter_context(wrapped(Names.new_lowering, _pass_constants))
            stack.enter_context(wrapped(Names.executable_from_module, _keep_text))
        yield


def contents(value: object) -> str:
    """Returns a number as it is, and of a larger array the type and a digest."""
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return describe(value)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if isinstance(array, np.ndarray) and not array.ndim:
        return str(array)
    parts = [copies[0].value for copies in device_copies.read(array).values()]
    digest = array_digest(np.concatenate(parts, axis=None))
    return f"{describe(array)} with digest {digest[:16]}"


def _spans_hosts(devices: Sequence[jax.Device]) -> bool:
    """Only CPU devices are the cluster's; any others are a fake's."""
    hosts = {device.process_index for device in devices if device.platform == "cpu"}
    return len(hosts) > 1 and devices[0].client.process_index() in hosts


def _pass_constants(
    init: Callable[..., None], lowering: Any, /, *args: object, **options: object
) -> None:
    """Newer JAX turns large arrays that a function closes over into hidden arguments.

    A lowering hands its `compile_args` to `_keep_text`, but not those arrays.
    """
    init(lowering, *args, **options)
    lowering.compile_args["closed_over"] = lowering.const_args


def _keep_text(
    from_hlo: Callable[..., Any],
    name: str,
    module: Any,
    closed_over: Sequence[object] = (),
    **options: object,
) -> object:
    if not _spans_hosts(
        tuple(cast(Sequence[jax.Device], options["device_list"] or ()))
    ):
        return from_hlo(name, module, **options)
    text = tuple(module.operation.get_asm(enable_debug_info=x) for x in (False, True))
    compiled = from_hlo(name, module, **options)
    with jax.transfer_guard("allow"):
        constants = list(map(contents, closed_over))
    compiled.build_unsafe_call = functools.partial(
        compiled.build_unsafe_call, text, constants
    )
    return compiled

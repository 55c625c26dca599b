"""Steps in each time this process starts a program that spans several hosts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax

from faketools._jax.hooks.launching import on_load
from faketools._jax.hooks.patch import wrapped
from faketools._jax.hooks.settings import no_tracing_off_the_fast_path
from faketools._jax.names import Names
from faketools._jax.releases import HOSTS_MEET_BY_FINGERPRINT

Start = Callable[..., Sequence[object]]
"""Takes a program's flat arguments, and returns its flat results."""


@dataclasses.dataclass(frozen=True)
class Executable:
    """A compiled program whose devices belong to this host and others.

    Attributes:
        devices: In the order that the program numbers them.
        inputs: The type and the sharding of each argument that it uses.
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
    ) -> Start:
        start, devices = original(unloaded), tuple(unloaded.device_list)
        if not _spans_hosts(devices):
            return start
        executable = Executable(
            unloaded.name,
            devices,
            list(zip(unloaded.input_avals, unloaded.input_shardings, strict=False)),
            list(zip(unloaded.output_avals, unloaded.output_shardings, strict=False)),
            text,
            unloaded.xla_executable.get_hlo_text(),
            unloaded.xla_executable.fingerprint if HOSTS_MEET_BY_FINGERPRINT else None,
        )
        return replace(executable, start)

    keeping_text = wrapped(Names.executable_from_module, _keep_text)
    with (
        on_load(build),
        keeping_text if with_text else contextlib.nullcontext(),
        no_tracing_off_the_fast_path(),
    ):
        yield


def _spans_hosts(devices: Sequence[jax.Device]) -> bool:
    """Only CPU devices are the cluster's; any others are a fake's."""
    hosts = {device.process_index for device in devices if device.platform == "cpu"}
    return len(hosts) > 1 and devices[0].client.process_index() in hosts


def _keep_text(
    from_hlo: Callable[..., Any], name: str, module: Any, **options: object
) -> object:
    if not _spans_hosts(
        tuple(cast(Sequence[jax.Device], options["device_list"] or ()))
    ):
        return from_hlo(name, module, **options)
    text = tuple(module.operation.get_asm(enable_debug_info=x) for x in (False, True))
    compiled = from_hlo(name, module, **options)
    compiled.build_unsafe_call = functools.partial(compiled.build_unsafe_call, text)
    return compiled

"""Chooses the devices of a dry run, and the compiler behind them.

libtpu brings devices of its own. The other compilers get stand-ins, since the CUDA
plugin's devices lack memory kinds and slices when there is no GPU.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from faketools._errors import UnsupportedJaxError
from faketools._hardware import compile_options, devices, partitioner
from faketools._hardware.description import Hardware
from faketools._jax.compiled.types import Client, Module
from faketools._jax.hooks.compiling import (
    Compilation,
    Compile,
    Subscriber,
    cache_bypassed,
    on_compile,
)
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names
from faketools._pod.compilers import cuda, libtpu, tpu_layouts

_COMPILE_ONLY = "compile_only_runtime"

_compilers = weakref.WeakKeyDictionary[Client, Subscriber]()
_with_tpu_layouts = weakref.WeakSet[Client]()


def client_for(hardware: Hardware, on_cpu: bool) -> Client:
    """Reuses clients, so that what was compiled in one block serves the next."""
    is_tpu = hardware.chip.platform == "tpu"
    if is_tpu and not on_cpu:
        return _vendors_client(hardware)
    compiler: Subscriber = _partition
    if not on_cpu:
        compiler = functools.partial(_for_gpus, _vendors_client(hardware))
    elif reason := partitioner.refusal(hardware.count):
        raise UnsupportedJaxError(f"fake_pod: {reason}.")
    client = devices.client_for(hardware, has_hosts=True, role=on_cpu)
    _compilers[client] = compiler
    if is_tpu:
        _with_tpu_layouts.add(client)
    return client


@functools.lru_cache(16)
def _vendors_client(hardware: Hardware) -> Client:
    return (libtpu if hardware.chip.platform == "tpu" else cuda).client_for(hardware)


def has_stand_ins(client: Client) -> bool:
    return client in _compilers


def imitates_layouts(client: Client) -> bool:
    return client in _with_tpu_layouts


@contextlib.contextmanager
def compiling_for_pods() -> Iterator[None]:
    with (
        on_compile(_compile, runtime=True),
        # Such a client cannot load from the persistent cache, and must not fill it.
        cache_bypassed(lambda client: client.runtime_type == _COMPILE_ONLY),
        compile_options.taking_stand_ins(),
        wrapped(Names.runtime_type, _runtime_type),
        wrapped(Names.is_c_api, _is_a_plugin),
        wrapped(Names.client_default_layout, _default_layout),
    ):
        yield


def _is_a_plugin(original: Callable[[Client], bool], client: Client) -> bool:
    return client in _compilers or original(client)


def _runtime_type(original: Callable[[Client], str], client: Client) -> str:
    return _COMPILE_ONLY if client in _compilers else original(client)


def _compile(compile: Compile, asked: Compilation) -> object:
    compiler = _compilers.get(asked.client)
    return compiler(compile, asked) if compiler else compile(asked)


def _for_gpus(client: Client, compile: Compile, asked: Compilation) -> object:
    gpus = client.devices()
    chosen = [gpus[device.id] for device in asked.devices]
    # The compile-only client refuses Python callbacks, which only a run needs.
    return compile(asked._replace(client=client, devices=chosen, callbacks=()))


def _partition(_: Compile, asked: Compilation) -> object:
    platform = asked.client._raw_platform
    executable = partitioner.partition(asked.module, asked.options, platform)
    return _Planned(executable, asked.module if platform == "tpu" else None)


class _Planned(partitioner.Partitioned):
    """What the CPU's compiler makes of a program, with the pod's layouts."""

    def __init__(self, inner: partitioner.Partitioned, for_tpu: Module | None) -> None:
        vars(self).update(vars(inner))
        self._layouts: tuple[Sequence[object], Sequence[object]]
        if for_tpu is None:
            self._layouts = inner.get_parameter_layouts(), inner.get_output_layouts()
        else:
            self._layouts = tpu_layouts.of_program(for_tpu, inner.get_hlo_text())

    def get_parameter_layouts(self) -> Sequence[object]:
        return self._layouts[0]

    def get_output_layouts(self) -> Sequence[object]:
        return self._layouts[1]

    def __reduce__(self) -> str:
        raise TypeError(
            "A program that fake_pod compiled with compiler='cpu' cannot be "
            "serialized, since no hardware could load it. Use the pod's own compiler."
        )


def _default_layout(
    original: Callable[..., object],
    client: Client,
    dtype: np.dtype[np.generic],
    shard_shape: Sequence[int],
    device: jax.Device,
) -> object:
    if client not in _with_tpu_layouts:
        return original(client, dtype, shard_shape, device)
    return tpu_layouts.default(shard_shape, jax.dtypes.itemsize_bits(dtype))

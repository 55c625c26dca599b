"""`fake_colocated_python`: colocated Python held to what a real runtime demands.

The accelerators and their CPUs are two sets of real CPU devices, which JAX will not
mix. Calls run synchronously; the log says which would have blocked the controller.
"""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import overload

import jax
import numpy as np

from faketools._colocated.executor import Executor, InProcess, Job, OnHosts
from faketools._colocated.specs import Rules, check_concrete, spec_of
from faketools._colocated.takeover import (
    Program,
    colocated_python_taken_over,
    serialize_as_jax_does,
)
from faketools._errors import ForeignDeviceError
from faketools._hosts.cluster import MAX_HOSTS, checked_timeout
from faketools._hosts.pickling import Codec, require_cloudpickle
from faketools._hosts.shards import put_together, take_apart
from faketools._jax import unknowns
from faketools._jax.hooks.devices import BACKEND, Backend, pooled_clients
from faketools._jax.meshes import no_mesh
from faketools._jax.tracing import outside_traces
from faketools._util.arguments import MAX_DEVICES, checked_count, is_integer
from faketools._util.frames import user_location
from faketools._util.lifecycle import Fake, pickled_as_its_call
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import counted, table

_NAME = "fake_colocated_python"
_DEFAULT_TIMEOUT = 60


@dataclasses.dataclass(frozen=True)
class ColocatedCall:
    """One call of a colocated function or method.

    Attributes:
        name: The function's name, or `Class.method`.
        blocking: Whether the controller would wait for it, as it does for the first
            call with given input specs if there is no `out_specs_fn`.
        devices: The CPU devices that it ran on.
        location: The `file:line` that made the call.

    Example:
        >>> from jax.experimental import colocated_python as cp
        >>> with faketools.fake_colocated_python(1) as log:
        ...     x = jax.device_put(np.ones(2, "float32"), jax.devices("cpu")[0])
        ...     y = cp.colocated_python(lambda x: -x)(x)
        >>> log[0].name, log[0].blocking
        ('<lambda>', True)
    """

    __module__ = "faketools"

    name: str
    blocking: bool
    devices: tuple[jax.Device, ...]
    location: str


class ColocatedLog(Sequence[ColocatedCall]):
    """The calls made under one `fake_colocated_python`, oldest first.

    It is a sequence of `ColocatedCall`s.

    Example:
        >>> from jax.experimental import colocated_python as cp
        >>> negate = cp.colocated_python(lambda x: -x)
        >>> with faketools.fake_colocated_python(1) as log:
        ...     x = jax.device_put(np.ones(2, "float32"), jax.devices("cpu")[0])
        ...     y = negate.specialize(out_specs_fn=lambda x: x)(x)
        >>> len(log), log.blocking
        (1, [])
        >>> log.assert_never_blocked()
    """

    __module__ = "faketools"

    def __init__(self) -> None:
        self._calls: list[ColocatedCall] = []

    @overload
    def __getitem__(self, index: int) -> ColocatedCall: ...

    @overload
    def __getitem__(self, index: slice) -> list[ColocatedCall]: ...

    def __getitem__(self, index: int | slice) -> ColocatedCall | list[ColocatedCall]:
        return self._calls[index]

    def __len__(self) -> int:
        return len(self._calls)

    def __repr__(self) -> str:
        calls = counted(len(self), "call")
        return f"<ColocatedLog: {calls}, {len(self.blocking)} blocking>"

    @property
    def blocking(self) -> list[ColocatedCall]:
        """The calls for which the controller would have waited."""
        return [call for call in self._calls if call.blocking]

    def clear(self) -> None:
        """Forgets the calls so far, such as those of a warm-up."""
        self._calls.clear()

    def assert_never_blocked(self) -> None:
        """Checks that no call would have made the controller wait.

        Raises:
            AssertionError: If one would have, or if no call was made.
        """
        __tracebackhide__ = True
        if not self:
            raise AssertionError("assert_never_blocked: no colocated call was made")
        if blocking := self.blocking:
            lines = [
                f"assert_never_blocked: {len(blocking)} of "
                f"{counted(len(self), 'colocated call')} would block the controller",
                *table([(c.name, c.location) for c in blocking], len(blocking)),
                "It waits for a first call in order to learn the output specs. "
                "Declare them with specialize(out_specs_fn=...).",
            ]
            raise AssertionError("\n".join(lines))


@pickled_as_its_call
def fake_colocated_python(
    n_devices: int = 4, *, hosts: int = 0, timeout: float | None = _DEFAULT_TIMEOUT
) -> Fake[ColocatedLog]:
    """Gives JAX stand-in accelerators, each with its own colocated CPU device.

    Calls of `jax.experimental.colocated_python` code are checked against their
    specs and devices, and logged. It reaches every alias, code that was decorated
    before it was entered, and other threads.

    Args:
        n_devices: How many accelerators, from 1 to 2048.
        hosts: How many processes run the colocated code, each for an equal run of
            the devices, from 0 to 64. With 0 it runs in the calling thread.
        timeout: Seconds that one call may take on the hosts. None waits for ever.

    Returns:
        A fake, to use in a `with` block or as a decorator. It gives a `ColocatedLog`.

    Raises:
        ValueError: A count is out of range, or `hosts` does not divide `n_devices`.
        ModuleNotFoundError: cloudpickle is not installed.

    Example:
        >>> from jax.experimental import colocated_python as cp
        >>> with faketools.fake_colocated_python(2) as log:
        ...     [cpu] = cp.colocated_cpu_devices(jax.devices()[:1])
        ...     x = jax.device_put(np.ones(2, "float32"), cpu)
        ...     print(cp.colocated_python(lambda x: x + 1)(x))
        [2. 2.]
        >>> log
        <ColocatedLog: 1 call, 1 blocking>
    """
    if callable(n_devices):
        raise TypeError(f"{_NAME} needs parentheses as a decorator: @{_NAME}().")
    n_devices = checked_count(_NAME, "n_devices", n_devices, MAX_DEVICES)
    if not (is_integer(hosts) and hosts == 0):
        hosts = checked_count(_NAME, "hosts, if not 0,", hosts, MAX_HOSTS)
    if hosts and n_devices % hosts:
        raise ValueError(
            f"{_NAME}: {hosts} hosts cannot split {n_devices} devices equally."
        )
    seconds = checked_timeout(_NAME, timeout)
    if not hosts and timeout not in (None, _DEFAULT_TIMEOUT):
        raise ValueError(f"{_NAME}: only a call on hosts can time out. Pass hosts=1.")
    require_cloudpickle(_NAME)

    @contextlib.contextmanager
    def activate() -> Iterator[ColocatedLog]:
        with contextlib.ExitStack() as stack:
            # If it is never stopped, it must end while Python can still end hosts.
            atexit.register(stack.close)
            stack.callback(atexit.unregister, stack.close)
            backend = stack.enter_context(_stand_in_accelerators(n_devices))
            place = (
                OnHosts(_NAME, backend.cpu.devices(), hosts, seconds)
                if hosts
                else InProcess(backend.cpu)
            )
            runtime = _Runtime(backend, stack.enter_context(place.running()))
            stack.callback(runtime.close)
            stack.enter_context(_RUNTIME.on(runtime))
            yield runtime.log

    return Fake(f"{_NAME}({n_devices}{f', hosts={hosts}' if hosts else ''})", activate)


class _Handle:
    """Keeps a function or an object alive in the executor, for as long as it lives."""

    _keys = itertools.count()

    def __init__(self, executor: Executor) -> None:
        self.key = next(self._keys)
        weakref.finalize(self, executor.release, self.key).atexit = False


@dataclasses.dataclass
class _State:
    """What the runtime has learnt of a program. It must not refer to the program."""

    handle: _Handle
    # In a tuple, since None is the spec of a function that returns nothing.
    out_specs: tuple[object] | None


class _Runtime:
    """What stands in for the real runtime, from one entry of the fake to its exit."""

    def __init__(self, backend: Backend, executor: Executor) -> None:
        self.log = ColocatedLog()
        self._executor = executor
        assert backend.default
        self._accelerators = backend.default.devices()
        self._cpus = backend.cpu.devices()
        self._cpu_of = dict(zip(self._accelerators, self._cpus, strict=True))
        self._meshes: dict[jax.sharding.Mesh, jax.sharding.Mesh] = {}
        self._lock = threading.RLock()
        self._states = weakref.WeakKeyDictionary[Program, _State]()
        self._objects = weakref.WeakValueDictionary[int, _Handle]()
        # A method outlives its programs when JAX's caches are cleared.
        self._methods = weakref.WeakKeyDictionary[Callable[..., object], _Handle]()

    def close(self) -> None:
        self._states.clear()
        self._methods.clear()

    def is_on_accelerators(self, array: jax.Array) -> bool:
        return not self._cpu_of.keys().isdisjoint(array.sharding.device_set)

    def cpu_devices(self, devices: Sequence[jax.Device]) -> list[jax.Device]:
        for device in devices:
            if not isinstance(device, jax.Device) or device.platform != "cpu":
                raise TypeError(
                    f"colocated_cpu_devices takes a Mesh or a flat list of devices "
                    f"from jax.devices() inside {_NAME}, but got the item {device!r}."
                )
        return [self._cpu_of.get(device, device) for device in devices]

    def cpu_mesh(self, mesh: jax.sharding.Mesh) -> jax.sharding.Mesh:
        if mesh not in self._meshes:
            devices = np.array(self.cpu_devices(mesh.devices.ravel().tolist()))
            self._meshes[mesh] = jax.sharding.Mesh(
                devices.reshape(mesh.devices.shape), mesh.axis_names, mesh.axis_types
            )
        return self._meshes[mesh]

    def check_arrays(self, name: str, args: object, kwargs: object) -> None:
        check_concrete(name, args, kwargs)

    def check(self, program: Program) -> None:
        self._rules(program).check_program()

    def call(self, program: Program, args: object, kwargs: object) -> object:
        __tracebackhide__ = True
        rules = self._rules(program)
        state = self._state(program, rules)
        rules.check_inputs(args, kwargs)
        expected = state.out_specs
        self.log._calls.append(
            ColocatedCall(program.name, not expected, program.devices, user_location())
        )
        leaves, in_tree = jax.tree.flatten((args, kwargs))
        # The controller's mesh and traces do not reach the other side.
        with outside_traces(), no_mesh():
            method = program.method and program.method.name
            inputs = [take_apart(leaf) for leaf in leaves]
            job = Job(state.handle.key, method, program.devices, in_tree, inputs)
            name = f"colocated {program.name}"
            outcomes = self._executor.run(name, job, _maker(program))
            # Another thread's first call may have come back in the meantime.
            shards = rules.merged_outputs(outcomes, state.out_specs)
            result = outcomes[0].tree.unflatten(map(put_together, shards))
        state.out_specs = state.out_specs or (jax.tree.map(spec_of, result),)
        return result

    def _rules(self, program: Program) -> Rules:
        return Rules(program, self._accelerators, self._cpus)

    def _state(self, program: Program, rules: Rules) -> _State:
        with self._lock:
            if program not in self._states:
                rules.check_program()
                self._check_picklable(program)
                declared = (rules.declared_outputs(),) if program.out_specs_fn else None
                self._states[program] = _State(self._handle(program), declared)
            return self._states[program]

    def _handle(self, program: Program) -> _Handle:
        if not program.method:
            return _Handle(self._executor)
        handle = self._objects.get(program.method.instance) or _Handle(self._executor)
        self._objects[program.method.instance] = handle
        self._methods[program.function] = handle
        return handle

    def _check_picklable(self, program: Program) -> None:
        make = _maker(program)
        try:
            serialize_as_jax_does(make)
            Codec(self._cpus).dumps(make)
        except Exception as error:
            reason = str(error).rstrip(".")
            if isinstance(error, ForeignDeviceError):
                reason = "it holds a mesh or sharding that is not on the CPU devices"
            raise TypeError(
                f"colocated {program.name} cannot be pickled: {reason}. Its closure, "
                "the globals it uses and a constructor's arguments are all sent. A "
                "mesh or sharding from colocated_cpu_devices(...) can be; a bare "
                "device, a lock or an open file cannot."
            ) from error


_RUNTIME: SharedPatch[_Runtime] = SharedPatch(
    lambda _: colocated_python_taken_over(_RUNTIME.current)
)


def _why_unknown(subject: object, aspect: unknowns.Aspect) -> str | None:
    if (
        aspect is unknowns.Aspect.PLATFORM
        and isinstance(subject, jax.Array)
        and not isinstance(subject, jax.core.Tracer)
        and any(each.is_on_accelerators(subject) for each in _RUNTIME.settings())
    ):
        return (
            f"it is on the accelerators of {_NAME}, which are really CPUs. Compare "
            'x.devices() with jax.devices() or jax.devices("cpu")'
        )
    return None


unknowns.register(_why_unknown)


def _maker(program: Program) -> Callable[[], object]:
    if program.method:
        return program.method.constructor
    return functools.partial(_itself, program.function)


def _itself(value: object) -> object:
    return value


@contextlib.contextmanager
def _stand_in_accelerators(count: int) -> Iterator[Backend]:
    """Makes one set of CPU devices the default, and another the CPU backend."""
    # Real colocated Python never runs on these, so JAX has cached none for them.
    backend = Backend(*pooled_clients(count, "colocated", "accelerator"))
    with BACKEND.on(backend):
        yield backend

"""The errors that users see. Each one is exported by the package."""


class Error(Exception):
    """The base of faketools' own exceptions. A failed check is an `AssertionError`.

    Example:
        >>> try:
        ...     faketools.assert_tree_all_finite({"f": abs})
        ... except faketools.Error as error:
        ...     print(type(error).__name__)
        MisuseError
    """

    __module__ = "faketools"


class MisuseError(Error, AssertionError, ValueError):
    """An assertion was called in a way that cannot check anything.

    Example:
        >>> faketools.assert_tree_all_finite({"f": abs})
        Traceback (most recent call last):
        faketools.MisuseError: assert_tree_all_finite: ...
    """

    __module__ = "faketools"


class UnsupportedJaxError(Error, RuntimeError):
    """The installed JAX lacks something that a feature is built on.

    Example:
        >>> try:
        ...     with faketools.lockstep():
        ...         print("This JAX can run lockstep.")
        ... except faketools.UnsupportedJaxError as error:
        ...     print(error)  # Says which release of JAX to install.
        This JAX can run lockstep.
    """

    __module__ = "faketools"


class RestrictedBackendError(Error, RuntimeError):
    """JAX was about to compile for a platform that `restrict_backends` rules out.

    Example:
        >>> with faketools.restrict_backends(forbidden=["cpu"]):
        ...     jax.jit(lambda x: x + 1)(1)
        Traceback (most recent call last):
        faketools.RestrictedBackendError: restrict_backends forbids compiling ...
    """

    __module__ = "faketools"


class CollectiveMismatchError(Error, RuntimeError):
    """Replicas that must meet at a collective did different things.

    Example:
        >>> def step(x):
        ...     return jax.lax.psum(x, "i") if x > 0 else x
        >>> with faketools.lockstep():
        ...     jax.pmap(step, "i")(jnp.arange(2))
        Traceback (most recent call last):
        faketools.CollectiveMismatchError: replicas disagree on collective 1 ...
    """

    __module__ = "faketools"


class InvalidGroupsError(Error, ValueError, TypeError, RuntimeError):
    """Bad `axis_index_groups`. JAX raises any of the bases, by who notices.

    Example:
        >>> def step(x):
        ...     return jax.lax.psum(x, "i", axis_index_groups=[[0], [1]])
        >>> with faketools.fake_pmap():
        ...     jax.pmap(step, "i")(jnp.arange(3))
        Traceback (most recent call last):
        faketools.InvalidGroupsError: ... replica 2 is left out...
    """

    __module__ = "faketools"


class InvalidAxisNameError(Error, TypeError, ValueError):
    """A bad `axis_name` of pmap. JAX raises either base, by the kind of name.

    Example:
        >>> with faketools.fake_pmap():
        ...     jax.pmap(abs, axis_name="")(jnp.arange(2))
        Traceback (most recent call last):
        faketools.InvalidAxisNameError: pmap: axis_name must be ...
    """

    __module__ = "faketools"


class UnportableError(Error, ValueError):
    """A program is tied to this process, so that it cannot be loaded again.

    Example:
        >>> program = jax.jit(lambda x: jax.debug.print("{}", x)).lower(1).compile()
        >>> faketools.reload_executable(program, jax.devices())
        Traceback (most recent call last):
        faketools.UnportableError: ... has a host callback ...
    """

    __module__ = "faketools"


class ForeignDeviceError(Error, TypeError):
    """Something to be sent to a host holds a device that the host does not have.

    Example:
        >>> device = jax.devices()[0]
        >>> faketools.run_on_hosts(lambda: device, hosts=1)
        Traceback (most recent call last):
        faketools.ForeignDeviceError: ...
    """

    __module__ = "faketools"


class ConstructorError(Error, TypeError, ValueError):
    """A wrong call of a dataclass: a TypeError in Python, a ValueError in chex.

    Example:
        >>> @faketools.dataclass
        ... class Point:
        ...     x: int
        >>> Point(y=1)
        Traceback (most recent call last):
        faketools.ConstructorError: Point() got unexpected kwargs ['y']...
    """

    __module__ = "faketools"


class NoDataError(Error, RuntimeError):
    """The program read the value of an array that `fake_pod` never computed.

    Example:
        >>> with faketools.fake_pod("v5e-4", compiler="cpu"):
        ...     float(jnp.ones(2**20).sum())
        Traceback (most recent call last):
        faketools.NoDataError: ... reads the value of f32[], which has none: ...
    """

    __module__ = "faketools"


class PodMemoryError(Error, RuntimeError):
    """A device of a `fake_pod` would run out of memory.

    Attributes:
        needed_bytes: What the fullest device would have to hold. It is None if the
            compiler refused the program without saying so.
        capacity_bytes: What one device can hold.

    Example:
        >>> with faketools.fake_pod("v5e-1", compiler="cpu"):
        ...     arrays = [jnp.zeros((1536, 1024, 1024)) for _ in range(3)]
        Traceback (most recent call last):
        faketools.PodMemoryError: ... needs 18.0 GiB on a device of v5e-1, ...
    """

    __module__ = "faketools"

    def __init__(
        self, message: str, needed_bytes: int | None, capacity_bytes: int
    ) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.capacity_bytes = capacity_bytes

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.needed_bytes, self.capacity_bytes)


class HostError(Error, RuntimeError):
    """A host raised, exited, was killed or ran out of time.

    `__cause__` is the exception that the host raised, or a `TimeoutError`. It is
    None if the host's process ended.

    Attributes:
        process_index: The host that failed first. After a time-out, the lowest one
            that had not finished.
        remote_traceback: That host's traceback, or the stack at which it was stuck
            or crashed. It is empty if the process left none.

    Example:
        >>> faketools.run_on_hosts(lambda: 1 / jax.process_index(), hosts=1)
        Traceback (most recent call last):
        faketools.HostError: ...ZeroDivisionError...
    """

    __module__ = "faketools"

    def __init__(
        self, message: str, process_index: int, remote_traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.process_index = process_index
        self.remote_traceback = remote_traceback

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.process_index), vars(self)

"""Makes NumPy ask an array on a CPU for its value, as it must on an accelerator.

Otherwise NumPy takes the memory through the buffer protocol, in C, where no hook sees
it. `jax.transfer_guard` does not either, since nothing is transferred.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import NoReturn

from faketools._jax.hooks.patch import patched
from faketools._jax.lookup import unsupported
from faketools._jax.names import Names, private

_BF_GETBUFFER = 1  # Its number in CPython's typeslots.h.


def turned_off() -> contextlib.AbstractContextManager[None]:
    if sys.version_info >= (3, 12):
        return patched(Names.array_buffer, _refuse)
    return _slot_cleared(private.ArrayImpl)


def _refuse(array: object, flags: int) -> NoReturn:
    raise BufferError(
        "Inside assert_no_host_sync, as on an accelerator, use np.asarray."
    )


@contextlib.contextmanager
def _slot_cleared(array_type: type) -> Iterator[None]:
    """For Python 3.11: clears the pointer to the C function in the type itself.

    That Python has no `__buffer__` to replace, and the type cannot be subclassed.
    Wrapping NumPy's functions would miss its operators and the names already imported.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    function = signature(("PyType_GetSlot", ctypes.pythonapi))(
        array_type, _BF_GETBUFFER
    )
    count = type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p * count).from_address(id(array_type))
    places = [i for i in range(count) if words[i] == function]
    if not function or len(places) != 1:
        raise unsupported("the buffer protocol of its arrays")
    try:
        words[places[0]] = None
        yield
    finally:
        words[places[0]] = function

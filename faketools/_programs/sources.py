"""Names an operation by the Python stack and the scopes that its program keeps."""

from collections.abc import Sequence

from faketools._jax.compiled.operations import Frame
from faketools._util.frames import is_users


def own_frames(stack: Sequence[Frame]) -> list[Frame]:
    """Leaves out the frames of installed libraries, such as JAX and Flax."""
    return [frame for frame in stack if is_users(frame.file)]


def own_line(stack: Sequence[Frame]) -> str | None:
    """Returns the innermost `file:line`, outside installed libraries if possible."""
    frames = own_frames(stack) or stack
    return f"{frames[0].file}:{frames[0].line}" if frames else None


def operation_name(op_name: str) -> str:
    """Leaves out the scopes. XLA joins the names of merged operations with colons."""
    return op_name.rpartition("/")[2].partition(":")[0].strip("()")

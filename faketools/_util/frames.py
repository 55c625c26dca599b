"""Finds the user's line on the stack, for messages."""

import os
import re
import sys
import sysconfig
import traceback
from types import FrameType

PACKAGE_FOLDER = sys.modules[__name__.partition(".")[0]].__path__[0] + os.sep

_NEVER_THE_USER = {"faketools", "jax", "jaxlib", "contextlib", "unittest", "absl"}
_TEST_RUNNERS = {"_pytest", "pluggy", "runpy"}
_PYTHON_FOLDER = sysconfig.get_path("stdlib") + os.sep
# By name, since `uv run --with`, Bazel and Nix add folders that `site` does not list.
_PACKAGES_FOLDER = re.compile(r"[/\\](site|dist)-packages[/\\]")


def is_installed(file: str) -> bool:
    """Whether `file` is part of Python or of an installed package."""
    return file.startswith(_PYTHON_FOLDER) or bool(_PACKAGES_FOLDER.search(file))


def is_users(file: str) -> bool:
    """Whether `file` is the user's own, and not Python's, a library's or ours."""
    return not (is_installed(file) or file.startswith((PACKAGE_FOLDER, "<frozen ")))


def package_of(frame: FrameType) -> str:
    """Returns the top-level package whose code a frame runs."""
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def user_frame(*, skip_libraries: bool = False) -> FrameType:
    """Returns the innermost frame that is not of faketools, JAX or a test framework.

    With `skip_libraries`, installed packages such as Flax are passed over as well,
    unless the test itself is in one.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    outside = [frame for frame in frames if package_of(frame) not in _NEVER_THE_USER]
    for frame in outside if skip_libraries else ():
        if package_of(frame) in _TEST_RUNNERS:
            break
        if is_users(frame.f_code.co_filename):
            return frame
    return outside[0] if outside else frames[-1]


def user_location(*, skip_libraries: bool = False) -> str:
    """Returns the `file:line` of `user_frame`."""
    frame = user_frame(skip_libraries=skip_libraries)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def frame_text(frame: FrameType) -> str:
    """Returns `file:line in function`."""
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"

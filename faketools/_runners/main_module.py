"""Runs a program as `__main__`, as the `python` command does.

`runpy` takes the module away when its code returns. Threads, `atexit` functions and
`pickle` still need it then.
"""

import builtins
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType, TracebackType

from faketools._util.frames import PACKAGE_FOLDER


class Program:
    """What follows Python's options: a path, `-m MODULE`, `-c CODE` or `-`."""

    def __init__(self, command: list[str]) -> None:
        if not command:
            raise ValueError("SCRIPT is missing.")
        first, *self._arguments = command
        self._option = first[:2] if first.startswith("-") else ""
        self._target = first.removeprefix(self._option)
        if self._option in ("-m", "-c") and not self._target:
            if not self._arguments:
                raise ValueError(f"{first} needs an argument.")
            self._target = self._arguments.pop(0)
        elif self._option not in ("", "-", "-m", "-c"):
            raise ValueError(f"Python's own {first} goes before `-m faketools`.")
        elif not (self._option or os.path.exists(first) or pkgutil.get_importer(first)):
            raise ValueError(
                f"SCRIPT must be the path of a Python file, got {first!r}."
            )
        self.name = self._target if self._option in ("", "-m") else "the program"

    def run(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv[:] = [self._option or self._target, *self._arguments]
        try:
            exec(self._load(main), vars(main))
        except BaseException as error:
            if not isinstance(error, SystemExit):
                _hide_our_frames()
            raise

    def _load(self, main: ModuleType) -> CodeType:
        """Returns the code, having set up `main`, `sys.argv` and `sys.path` for it."""
        if self._option == "-m":  # Our own `-m` has put the right folder on the path.
            spec = _spec_of_module(self._target)
            sys.argv[0] = str(spec.origin)
            return _code_of(spec, main)
        if self._option:
            _search_first("")
            if self._option == "-c":
                return compile(self._target, "<string>", "exec")
            main.__file__ = "<stdin>"
            return compile(sys.stdin.buffer.read(), "<stdin>", "exec")
        path = os.path.join(os.getcwd(), self._target)
        if importer := pkgutil.get_importer(path):  # A folder or a zip file.
            _search_first(path, even_if_safe=True)
            if found := importer.find_spec("__main__"):
                return _code_of(found, main)
            sys.exit(f"faketools: {self._target} has no __main__.py.")
        _search_first(os.path.dirname(os.path.realpath(path)))
        kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
        vars(main).update(__file__=path, __cached__=None)
        main.__loader__ = kind("__main__", path)
        with open(path, "rb") as file:  # The loader would write a script's bytecode.
            if kind is SourceFileLoader:
                return compile(file.read(), path, "exec")
            code: CodeType | None = pkgutil.read_code(file)
        return code or sys.exit(f"faketools: {path} is not for this Python.")


def _search_first(folder: str, *, even_if_safe: bool = False) -> None:
    """Puts `folder` where `-m faketools` has put the working directory."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif even_if_safe:
        sys.path.insert(0, folder)


def _spec_of_module(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # A package's own import.
            raise
        spec = None
    if spec is None:
        sys.exit(f"faketools: there is no module named {name}.")
    is_package = spec.submodule_search_locations is not None
    return _spec_of_module(f"{name}.__main__") if is_package else spec


def _code_of(spec: ModuleSpec, main: ModuleType) -> CodeType:
    vars(main).update(
        __spec__=spec,
        __loader__=spec.loader,
        __package__=spec.parent,
        __file__=spec.origin,
        __cached__=spec.cached,
    )
    get_code = getattr(spec.loader, "get_code", None)
    code: CodeType | None = get_code(spec.name) if get_code else None
    return code or sys.exit(f"faketools: {spec.name} has no Python code to run.")


def _hide_our_frames() -> None:
    """Makes the traceback of the error that ends the program start in the program."""
    show = sys.excepthook

    def show_from_program(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        sys.excepthook = show
        ours = PACKAGE_FOLDER, "<frozen "
        while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
            frames = frames.tb_next
        show(kind, error.with_traceback(frames), frames)

    sys.excepthook = show_from_program

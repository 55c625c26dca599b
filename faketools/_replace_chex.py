"""`replace_chex`: makes `import chex` give faketools, for every library at once."""

import dataclasses
import importlib.abc
import os
import re
import sys
import unittest
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from absl import flags

from faketools._util.arguments import N_CPU_DEVICES_FLAG

_package = sys.modules[__name__.partition(".")[0]]

# The modules under `chex._src` that other libraries import, and the names in each.
_MODULES = {
    "asserts": r"assert_\w+|\w+able_asserts|clear_trace_counter|if_args_not_none",
    "asserts_chexify": r"\w*[cC]hexify\w*|with_jittable_assertions",
    "dataclass": r"\w*dataclass\w*",
    "dimensions": r"Dimensions",
    "fake": r"fake_jit|fake_pmap\w*|set_n_cpu_devices",
    "pytypes": r"Array\w*|Device|Numeric|PRNGKey|PyTreeDef|Scalar|Shape",
    "restrict_backends": r"restrict_backends|RestrictedBackendError",
    "variants": r"\w*variants|ChexVariantType|TestCase|params_product",
    "warnings": r"warn_\w+|create_deprecated_function_alias",
}
_SKIP_PMAP = "chex_skip_pmap_variant_if_single_device"
_NEEDS_DEVICES = "chex_assert_multiple_cpu_devices"
_noted_cpu_count: list[int] = []


def replace_chex() -> None:
    """Makes `import chex` give faketools, from now on and in the whole process.

    Libraries that use chex then share faketools' `chexify`, `disable_asserts` and
    trace counters. chex need not be installed. Call it before those libraries are
    imported, or use `pytest --replace-chex`. A second call does nothing.

    Raises:
        RuntimeError: The real chex has already been imported.

    Example:
        >>> import subprocess, sys
        >>> program = (
        ...     "import faketools; faketools.replace_chex();"
        ...     "import chex; print(chex is faketools)"
        ... )
        >>> subprocess.check_output([sys.executable, "-c", program], text=True).strip()
        'True'
    """
    if chex_is_replaced():
        return
    real = sys.modules.get("chex")
    if real not in (None, _package):
        users = sorted(
            {
                name.partition(".")[0]
                for name, module in sys.modules.copy().items()
                if type(module) is ModuleType and vars(module).get("chex") is real
            }
        )
        by = f" (by {', '.join(users)})" if users else ""
        raise RuntimeError(
            f"replace_chex: the real chex has already been imported{by}, and what has "
            "imported it would keep it. Call replace_chex() before those imports, or "
            "give --replace-chex to pytest or to `python -m faketools`."
        )
    _define_flags()
    sys.meta_path.insert(0, _importer)
    sys.modules["chex"] = _package
    importlib.import_module("chex._src")


def chex_is_replaced() -> bool:
    return _importer in sys.meta_path


def obey_chex_flags(is_pmap: bool, device_count: Callable[..., int]) -> None:
    """Skips or fails a test with variants, if one of chex's flags says so."""
    if not chex_is_replaced():
        return
    if is_pmap and flags.FLAGS[_SKIP_PMAP].value and device_count() < 2:
        raise unittest.SkipTest(f"There is one device, and --{_SKIP_PMAP} is set.")
    if flags.FLAGS[_NEEDS_DEVICES].value and device_count("cpu") < 2:
        raise RuntimeError(
            f"--{_NEEDS_DEVICES} is set, but JAX has one CPU device. Call "
            "set_n_cpu_devices(n) before the tests, or use --fake-devices=N."
        )


def _define_flags() -> None:
    flags.DEFINE_alias("chex_n_cpu_devices", N_CPU_DEVICES_FLAG, module_name="chex")
    for name, text in {
        _SKIP_PMAP: "Skip pmap variants on one device, in place of faking devices.",
        _NEEDS_DEVICES: "Fail each test with variants if there is one CPU device.",
    }.items():
        flags.DEFINE_bool(name, False, text, module_name="chex")


def note_cpu_count(count: int) -> None:
    """chex would write it into XLA_FLAGS, which every child process inherits."""
    _noted_cpu_count[:] = [count]


def _cpu_count() -> int:
    if _noted_cpu_count:
        return _noted_cpu_count[0]
    pattern = r"xla_force_host_platform_device_count=(\d+)"
    return int(["1", *re.findall(pattern, os.environ.get("XLA_FLAGS", ""))][-1])


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith("chex."):
            return None
        if name == "chex._src" or name.removeprefix("chex._src.") in _MODULES:
            return ModuleSpec(name, self, is_package=name == "chex._src")
        raise ModuleNotFoundError(
            f"faketools has replaced chex, and has no {name}. Under chex._src it has "
            f"{', '.join(_MODULES)}."
        )

    def exec_module(self, module: ModuleType) -> None:
        part = module.__name__.rpartition(".")[2]
        if part not in _MODULES:
            vars(module)["__getattr__"] = _submodule
            return
        names = [n for n in _package.__all__ if re.fullmatch(_MODULES[part], n)]

        def load(name: str) -> object:
            if name not in names:
                raise AttributeError(f"module {module.__name__!r} has no {name!r}")
            return getattr(_package, name)

        vars(module).update(__all__=names, __getattr__=load)
        if part in ("fake", "variants"):
            vars(module)["FLAGS"] = flags.FLAGS
        if part == "fake":
            vars(module)["FakeContext"] = _package.Fake
            vars(module)["get_n_cpu_devices_from_xla_flags"] = _cpu_count
        if part == "dataclass":
            vars(module)["FrozenInstanceError"] = dataclasses.FrozenInstanceError


def _submodule(name: str) -> ModuleType:
    """With the real chex, `chex._src.fake` is there without an import of its own."""
    if name not in _MODULES:
        raise AttributeError(f"module 'chex._src' has no attribute {name!r}")
    return importlib.import_module(f"chex._src.{name}")


_importer = _Importer()

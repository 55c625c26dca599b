"""Test multi-device JAX on one CPU: exact fakes and strict assertions.

Each name is imported when first used, so importing the package loads neither JAX
nor pytest, and a JAX release that breaks one feature leaves the others working.
"""

import ast
import functools
import importlib
import pkgutil
import types
from typing import TYPE_CHECKING

from faketools import _old_pickles

__version__ = "0.2.0"

# The one list of exports. Type checkers read it, and so does `__getattr__` below.
if TYPE_CHECKING:
    from faketools._asserts.arrays.axes import (
        assert_axis_dimension as assert_axis_dimension,
        assert_axis_dimension_comparator as assert_axis_dimension_comparator,
        assert_axis_dimension_gt as assert_axis_dimension_gt,
        assert_axis_dimension_gteq as assert_axis_dimension_gteq,
        assert_axis_dimension_lt as assert_axis_dimension_lt,
        assert_axis_dimension_lteq as assert_axis_dimension_lteq,
    )
    from faketools._asserts.arrays.dimensions import Dimensions as Dimensions
    from faketools._asserts.arrays.dtypes import assert_type as assert_type
    from faketools._asserts.arrays.gradients import (
        assert_numerical_grads as assert_numerical_grads,
    )
    from faketools._asserts.arrays.scalars import (
        assert_equal as assert_equal,
        assert_exactly_one_is_none as assert_exactly_one_is_none,
        assert_is_divisible as assert_is_divisible,
        assert_not_both_none as assert_not_both_none,
        assert_scalar as assert_scalar,
        assert_scalar_in as assert_scalar_in,
        assert_scalar_negative as assert_scalar_negative,
        assert_scalar_non_negative as assert_scalar_non_negative,
        assert_scalar_positive as assert_scalar_positive,
    )
    from faketools._asserts.arrays.shapes import (
        assert_equal_rank as assert_equal_rank,
        assert_equal_shape as assert_equal_shape,
        assert_equal_shape_prefix as assert_equal_shape_prefix,
        assert_equal_shape_suffix as assert_equal_shape_suffix,
        assert_equal_size as assert_equal_size,
        assert_is_broadcastable as assert_is_broadcastable,
        assert_rank as assert_rank,
        assert_shape as assert_shape,
        assert_size as assert_size,
    )
    from faketools._asserts.arrays.tree_structure import (
        assert_tree_has_only_ndarrays as assert_tree_has_only_ndarrays,
        assert_tree_no_nones as assert_tree_no_nones,
        assert_tree_shape as assert_tree_shape,
        assert_tree_shape_prefix as assert_tree_shape_prefix,
        assert_tree_shape_suffix as assert_tree_shape_suffix,
        assert_trees_all_equal_comparator as assert_trees_all_equal_comparator,
        assert_trees_all_equal_dtypes as assert_trees_all_equal_dtypes,
        assert_trees_all_equal_shapes as assert_trees_all_equal_shapes,
        assert_trees_all_equal_shapes_and_dtypes as assert_trees_all_equal_shapes_and_dtypes,
        assert_trees_all_equal_sizes as assert_trees_all_equal_sizes,
        assert_trees_all_equal_structs as assert_trees_all_equal_structs,
    )
    from faketools._asserts.arrays.tree_values import (
        assert_tree_all_finite as assert_tree_all_finite,
        assert_trees_all_close as assert_trees_all_close,
        assert_trees_all_close_ulp as assert_trees_all_close_ulp,
        assert_trees_all_equal as assert_trees_all_equal,
    )
    from faketools._asserts.compare.traced.chexify import (
        ChexifyChecks as ChexifyChecks,
        block_until_chexify_assertions_complete as block_until_chexify_assertions_complete,
        chexify as chexify,
        with_jittable_assertions as with_jittable_assertions,
    )
    from faketools._asserts.compiled.collectives import (
        assert_collectives as assert_collectives,
    )
    from faketools._asserts.compiled.donation import assert_donated as assert_donated
    from faketools._asserts.compiled.host_sync import (
        assert_no_host_sync as assert_no_host_sync,
    )
    from faketools._asserts.compiled.layouts import (
        assert_layout as assert_layout,
        assert_layout_preserved as assert_layout_preserved,
    )
    from faketools._asserts.compiled.lowers_for import (
        assert_lowers_for as assert_lowers_for,
    )
    from faketools._asserts.compiled.matmul_dtype import (
        assert_matmul_dtype as assert_matmul_dtype,
    )
    from faketools._asserts.compiled.max_compiles import (
        assert_max_compiles as assert_max_compiles,
    )
    from faketools._asserts.compiled.max_memory import (
        assert_max_memory as assert_max_memory,
    )
    from faketools._asserts.compiled.max_traces import (
        assert_max_traces as assert_max_traces,
        clear_trace_counter as clear_trace_counter,
    )
    from faketools._asserts.compiled.portable import (
        assert_executable_portable as assert_executable_portable,
    )
    from faketools._asserts.compiled.restrict_backends import (
        restrict_backends as restrict_backends,
    )
    from faketools._asserts.enable_disable import (
        disable_asserts as disable_asserts,
        enable_asserts as enable_asserts,
        if_args_not_none as if_args_not_none,
    )
    from faketools._asserts.placement.devices import (
        assert_devices_available as assert_devices_available,
        assert_gpu_available as assert_gpu_available,
        assert_tpu_available as assert_tpu_available,
        assert_tree_is_on_device as assert_tree_is_on_device,
        assert_tree_is_on_host as assert_tree_is_on_host,
        assert_tree_is_sharded as assert_tree_is_sharded,
    )
    from faketools._asserts.placement.hosts_agree import (
        assert_hosts_agree as assert_hosts_agree,
    )
    from faketools._asserts.placement.replicas_equal import (
        assert_replicas_equal as assert_replicas_equal,
    )
    from faketools._asserts.placement.shardings import (
        assert_tree_is_partitioned as assert_tree_is_partitioned,
        assert_tree_sharding as assert_tree_sharding,
    )
    from faketools._asserts.placement.shards_differ import (
        assert_shards_differ as assert_shards_differ,
    )
    from faketools._colocated.fake import (
        ColocatedCall as ColocatedCall,
        ColocatedLog as ColocatedLog,
        fake_colocated_python as fake_colocated_python,
    )
    from faketools._compilation_cache.fake import (
        CompilationCache as CompilationCache,
        fake_compilation_cache as fake_compilation_cache,
    )
    from faketools._devices.fake import (
        fake_devices as fake_devices,
        set_n_cpu_devices as set_n_cpu_devices,
    )
    from faketools._equivalence.equivalent import assert_equivalent as assert_equivalent
    from faketools._equivalence.mesh_invariance import (
        assert_mesh_invariant as assert_mesh_invariant,
    )
    from faketools._errors import (
        CollectiveMismatchError as CollectiveMismatchError,
        ConstructorError as ConstructorError,
        Error as Error,
        ForeignDeviceError as ForeignDeviceError,
        HostError as HostError,
        InvalidAxisNameError as InvalidAxisNameError,
        InvalidGroupsError as InvalidGroupsError,
        MisuseError as MisuseError,
        NoDataError as NoDataError,
        PodMemoryError as PodMemoryError,
        RestrictedBackendError as RestrictedBackendError,
        UnportableError as UnportableError,
        UnsupportedJaxError as UnsupportedJaxError,
    )
    from faketools._helpers.dataclass import (
        Replaceable as Replaceable,
        dataclass as dataclass,
        mappable_dataclass as mappable_dataclass,
        register_dataclass_type_with_jax_tree_util as register_dataclass_type_with_jax_tree_util,
    )
    from faketools._helpers.deprecation import (
        create_deprecated_function_alias as create_deprecated_function_alias,
        warn_deprecated_function as warn_deprecated_function,
        warn_keyword_args_only_in_future as warn_keyword_args_only_in_future,
        warn_only_n_pos_args_in_future as warn_only_n_pos_args_in_future,
    )
    from faketools._helpers.replicate import (
        replicate as replicate,
        unreplicate as unreplicate,
    )
    from faketools._helpers.types import (
        Array as Array,
        ArrayBatched as ArrayBatched,
        ArrayDevice as ArrayDevice,
        ArrayDeviceTree as ArrayDeviceTree,
        ArrayDType as ArrayDType,
        ArrayNumpy as ArrayNumpy,
        ArrayNumpyTree as ArrayNumpyTree,
        ArraySharded as ArraySharded,
        ArrayTree as ArrayTree,
        Device as Device,
        Numeric as Numeric,
        PRNGKey as PRNGKey,
        PyTreeDef as PyTreeDef,
        Scalar as Scalar,
        Shape as Shape,
    )
    from faketools._hosts.run import run_on_hosts as run_on_hosts
    from faketools._jit.fake import fake_jit as fake_jit
    from faketools._layouts.fake import fake_layouts as fake_layouts
    from faketools._lockstep.fake import lockstep as lockstep
    from faketools._mesh.fake import fake_mesh as fake_mesh
    from faketools._pmap.fake import (
        fake_pmap as fake_pmap,
        fake_pmap_and_jit as fake_pmap_and_jit,
    )
    from faketools._pod.fake import fake_pod as fake_pod
    from faketools._pod.report import Pod as Pod, PodProgram as PodProgram
    from faketools._precision.fake import fake_precision as fake_precision
    from faketools._programs.collectives import (
        Collectives as Collectives,
        collectives_of as collectives_of,
    )
    from faketools._programs.communication import Collective as Collective
    from faketools._programs.reload import reload_executable as reload_executable
    from faketools._replace_chex import replace_chex as replace_chex
    from faketools._runners.test_case import TestCase as TestCase
    from faketools._runners.variants.cases import params_product as params_product
    from faketools._runners.variants.decorator import (
        ChexVariantType as ChexVariantType,
        all_variants as all_variants,
        variants as variants,
    )
    from faketools._training.gradient_flow import (
        assert_gradients_flow as assert_gradients_flow,
    )
    from faketools._training.leaks import assert_no_leak as assert_no_leak
    from faketools._util.lifecycle import Fake as Fake


# The oldest JAX has chex's names, `fake_devices` and the plugin, but not these.
_NEWER_FEATURES = frozenset(
    {
        "assert_collectives",
        "assert_donated",
        "assert_equivalent",
        "assert_executable_portable",
        "assert_gradients_flow",
        "assert_hosts_agree",
        "assert_layout",
        "assert_layout_preserved",
        "assert_lowers_for",
        "assert_matmul_dtype",
        "assert_max_compiles",
        "assert_max_memory",
        "assert_mesh_invariant",
        "assert_no_host_sync",
        "assert_no_leak",
        "assert_replicas_equal",
        "assert_shards_differ",
        "assert_tree_is_partitioned",
        "assert_tree_sharding",
        "collectives_of",
        "fake_colocated_python",
        "fake_compilation_cache",
        "fake_layouts",
        "fake_mesh",
        "fake_pod",
        "fake_precision",
        "lockstep",
        "reload_executable",
        "replicate",
        "run_on_hosts",
        "unreplicate",
    }
)


@functools.cache
def _module_by_export() -> dict[str, str]:
    source = ast.parse(pkgutil.get_data(__name__, "__init__.py") or b"")
    block = next(node for node in source.body if isinstance(node, ast.If))
    return {
        alias.name: str(node.module)
        for node in block.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }


# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:
    __all__ = sorted(_module_by_export())

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'faketools' has no attribute {name!r}")
        value = None
        if name in _NEWER_FEATURES:
            from faketools._jax.releases import refusal_for

            value = refusal_for(name)
        if value is None:
            value = getattr(importlib.import_module(_module_by_export()[name]), name)
        if isinstance(value, types.FunctionType):
            value.__module__ = __name__  # So that a pickle names no private module.
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_old_pickles.install()

# absl rejects a flag that is not defined by the time it parses the command line. This
# comes last, since a flag may start a fake at once.
from faketools import _flags as _flags  # noqa: E402

"""The table of JAX's names, against the installed JAX. Run it on a new release."""

import ast
import collections
import functools
import inspect
import re

import pytest
from support import ROOT

import faketools
from faketools._jax.lookup import Name
from faketools._jax.names import ATTRIBUTES, Names

TABLE = {key: name for key, name in vars(Names).items() if isinstance(name, Name)}
CHANGES = {"changed", "patched", "wrapped"}
BY_TEXT = {"getattr", "hasattr", "member"}
OF_OTHER_LIBRARIES = "_exit _get_library_path _getframe _max_workers _testMethodName"


@functools.cache
def modules():
    found = {}
    for path in (ROOT / "faketools").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = list(
            ast.walk(ast.parse(path.read_text()))
        )
    return found


def key_of(node):
    is_table = getattr(getattr(node, "value", None), "id", "") in ("Names", "private")
    return node.attr if isinstance(node, ast.Attribute) and is_table else None


@functools.cache
def names_used_by(module):
    return set(filter(None, map(key_of, modules()[module])))


@functools.cache
def imported_by(module):
    imports = [node for node in modules()[module] if isinstance(node, ast.ImportFrom)]
    found = {
        x for i in imports for a in i.names for x in (i.module, f"{i.module}.{a.name}")
    }
    return (found & modules().keys()) - {"faketools"}


def features_that_need(key):
    """Returns the public functions whose code can reach a use of the name."""
    users = {module for module in modules() if key in names_used_by(module)}
    while more := {m for m in modules() if imported_by(m) & users} - users:
        users |= more
    exports = faketools._module_by_export().items()
    return sorted(name for name, m in exports if m in users and name.islower())


def problem_with(name):
    if not name.exists:
        return None if name.optional else "is missing"
    if not name.takes:
        return None
    has = list(inspect.signature(name.value).parameters)
    known = [x.rstrip("?") for x in name.takes.split()]
    required = [x for x in name.takes.split() if not x.endswith("?")]
    if set(has) - set(known) or [x for x in has if x in required] != required:
        return f"now takes ({' '.join(has)}), not ({name.takes})"
    return None


def report(table):
    return "\n".join(
        f"{name} {problem}. {name.purpose}.\n"
        f"  May break: {', '.join(features_that_need(key))}"
        for key, name in table.items()
        if (problem := problem_with(name))
    )


def test_jax_has_every_name_with_the_expected_arguments():
    if problems := report(TABLE):
        pytest.fail(problems, pytrace=False)


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (Name("ad_checkpoint:gone", ""), "is missing"),
        (Name("ad_checkpoint:remat3", "", takes="fun"), "now takes (f policy"),
    ],
)
def test_the_report_says_what_changed_and_which_features_it_breaks(changed, problem):
    text = report({"remat3": changed})
    assert problem in text
    assert "lockstep" in text and "fake_pmap" not in text


def test_jax_has_every_private_attribute():
    def has(owner, attribute):
        # Most are set on instances, and so show only in the source.
        return hasattr(owner, attribute) or re.search(
            rf"\b{attribute}\b", inspect.getsource(owner)
        )

    missing = [
        f"{attribute} of {name}. {name.purpose}."
        for name, attributes in ATTRIBUTES.items()
        for attribute in attributes.split()
        if not (attribute.endswith("?") or has(name.value, attribute))
    ]
    assert missing == []


def test_every_private_attribute_of_jax_is_in_the_table():
    ours, read = set(OF_OTHER_LIBRARIES.split()), set()
    for node in (node for nodes in modules().values() for node in nodes):
        if isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", "") in ("self", "cls")
            (ours if is_own else read).add(node.attr)
        elif isinstance(node, ast.AnnAssign):  # A field of a dataclass.
            ours.add(getattr(node.target, "id", ""))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in BY_TEXT:
            read.update(x.value for x in node.args[1:2] if isinstance(x, ast.Constant))
    listed = set(" ".join(ATTRIBUTES.values()).replace("?", "").split())
    assert {x for x in read if re.match("_[^_]", x)} - ours - listed == set()
    assert listed <= read | ours


def test_every_name_in_the_table_is_used():
    assert set().union(*map(names_used_by, modules())) == TABLE.keys()


def test_no_name_is_looked_up_outside_the_table():
    making = {
        module
        for module, nodes in modules().items()
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Name"
    }
    assert making == {"faketools._jax.names", "faketools._jax.lookup"}


def test_each_place_is_changed_by_one_module():
    owners = collections.defaultdict(set)
    for module, nodes in modules().items():
        for node in nodes:
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in CHANGES:
                owners[key_of(node.args[0])].add(module)
    del owners[None]
    assert len(owners) > 50
    assert {key: found for key, found in owners.items() if len(found) > 1} == {}

"""Checks that all hosts hold the same arrays and plain values."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Unpack

import jax

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.placement.digests import ATTRIBUTES, STATIC, Node, Summary
from faketools._asserts.placement.host_exchange import exchange
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.text import counted, numbered, table

_Row = tuple[str, str]

_WHERE = "Call it in a function that faketools.run_on_hosts runs."
_ONE_HOST = (
    f"there is only one host, so nothing would be checked. {_WHERE} In a program that "
    "also runs alone, call it only if jax.process_count() > 1. To compare the devices "
    "of one host, use assert_replicas_equal."
)
_NOTHING_SHARED = (
    "no two hosts hold the same part of any leaf, so no value would be checked. Pass "
    "what each host computed or loaded, before it was split over the hosts."
)


@assertion
def assert_hosts_agree(tree: object, **options: Unpack[Options]) -> None:
    """Checks that every host holds the same tree, such as weights or a configuration.

    Every host must call it, and all get the same verdict. Hosts exchange digests of
    arrays, never their data, so arrays must be equal bit for bit. Of an array that
    spans hosts, the type, the sharding and the copies of each shard are compared.

    Args:
        tree: Arrays, numbers, strings, sets, dataclasses and other objects that can
            be pickled, with all their attributes. Functions are compared by name, code
            and closure.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If hosts differ. It names each such leaf and the odd hosts.
        MisuseError: If there is only one host, if a leaf cannot be read on some
            host, or if no two hosts hold the same part of any leaf.

    Example:
        >>> def set_up():
        ...     faketools.assert_hosts_agree({"seed": jax.process_index()})
        >>> faketools.run_on_hosts(set_up)
        Traceback (most recent call last):
        faketools.HostError: ... assert_hosts_agree: 1 leaf differs between 2 hosts
        ...
          ['seed']  host 1 differs from host 0: 1 vs 0
        ...
    """
    if reason := why_unknown(jax.devices()[0], Aspect.VALUES):
        raise Misuse(f"the hosts cannot be compared: {reason}. {_WHERE}")
    if jax.process_count() == 1:
        raise Misuse(_ONE_HOST)
    # No host raises before the exchange, which would leave the others waiting.
    with jax.transfer_guard("allow"):
        own = Summary(tree)
    everyone = exchange((own.root, own.shards, own.unreadable))
    roots, shards, unreadable = zip(*everyone, strict=True)
    if any(unreadable):
        raise _refusal(unreadable)
    rows: list[_Row] = []
    if len(set(roots)) > 1:
        nodes = {k: Node(*v) for each in exchange(own.nodes) for k, v in each.items()}
        rows += _differences(nodes, "", dict(enumerate(roots)))
    copies = _copies_by_region(shards)
    rows += _different_copies(copies, skip={path for path, _ in rows})
    if rows:
        differ = counted(len(rows), "leaf differs", "leaves differ")
        raise Failure(f"{differ} between {len(roots)} hosts", *table(rows, len(rows)))
    if not jax.tree.leaves(tree):
        raise Misuse("the tree has no leaves, so nothing would be checked.")
    has_shared = any(len(held) > 1 for held in copies.values())
    if own.spans_hosts and not (own.has_values or has_shared):
        raise Misuse(_NOTHING_SHARED)


def _refusal(unreadable: Sequence[Sequence[Sequence[str]]]) -> Misuse:
    hosts = collections.defaultdict(list)
    for host, found in enumerate(unreadable):
        for path, kind, problem in found:
            hosts[path, kind, problem].append(host)
    rows = [
        (path, kind, f"on {numbered('host', where)}: {problem}")
        for (path, kind, problem), where in hosts.items()
    ]
    summary = f"{counted(len(rows), 'leaf', 'leaves')} cannot be checked"
    return Misuse(summary, *table(rows, len(rows)))


def _differences(
    nodes: Mapping[str, Node], path: str, digests: Mapping[int, str | None]
) -> Iterator[_Row]:
    """Follows unequal digests down to the leaves. None is a part that a host lacks."""
    if len(set(digests.values())) < 2:
        return
    here = {host: nodes[digest] for host, digest in digests.items() if digest}
    if len(here) < len(digests) or len({node[:2] for node in here.values()}) > 1:
        yield path, _odd_hosts(_labels(here, digests))
        return
    is_container = all(node.is_container for node in here.values())
    keys = dict.fromkeys(key for node in here.values() for key in node.parts)
    own_keys = (n.parts.keys() - {STATIC, ATTRIBUTES} for n in here.values())
    keys_differ = len(set(map(frozenset, own_keys))) > 1
    found = False
    for key in sorted(keys, key=lambda key: key == ATTRIBUTES):
        # Static data lists the keys, and attributes hold the children once more.
        if (key == STATIC and keys_differ) or (key == ATTRIBUTES and found):
            continue
        parts = {host: node.parts.get(key) for host, node in here.items()}
        for row in _differences(nodes, path + key, parts):
            found = True
            yield row
            if not is_container:
                return


def _labels(here: Mapping[int, Node], hosts: Mapping[int, object]) -> dict[int, str]:
    """Words each host's value, with a digest where two would read the same."""
    texts = collections.Counter(text for text, _ in {n[:2] for n in here.values()})
    labels = dict.fromkeys(hosts, "absent")
    for host, (text, content, *_) in here.items():
        labels[host] = f"{text} with digest {content[:8]}" if texts[text] > 1 else text
    return labels


def _odd_hosts(labels: Mapping[int, str]) -> str:
    """Blames those that are not in the largest group of equal hosts."""
    ((usual, _),) = collections.Counter(labels.values()).most_common(1)
    odd = [host for host, label in labels.items() if label != usual]
    others = [host for host, label in labels.items() if label == usual]
    verb = "differs" if len(odd) == 1 else "differ"
    which = f" on host {odd[0]}" if len(set(labels.values())) > 2 else ""
    return (
        f"{numbered('host', odd)} {verb} from {numbered('host', others)}: "
        f"{labels[odd[0]]}{which} vs {usual}"
    )


def _copies_by_region(
    shards: Sequence[Mapping[str, tuple[str, Mapping[str, list[str]]]]],
) -> dict[tuple[str, str], dict[int, list[str]]]:
    """Returns each host's digests, by the path of an array and a region of it."""
    copies = collections.defaultdict[tuple[str, str], dict[int, list[str]]](dict)
    for host, arrays in enumerate(shards):
        for path, (kind, regions) in arrays.items():
            for region, digests in regions.items():
                copies[path, f"copy of {region} of {kind}"][host] = digests
    return copies


def _different_copies(
    copies: Mapping[tuple[str, str], Mapping[int, list[str]]], skip: set[str]
) -> Iterator[_Row]:
    for (path, region), held in copies.items():
        if path in skip or len({d for digests in held.values() for d in digests}) < 2:
            continue
        skip.add(path)
        if torn := [host for host, digests in held.items() if len(digests) > 1]:
            yield (
                path,
                f"the devices of {numbered('host', torn)} differ in their {region}",
            )
        else:
            labels = {host: f"digest {each[0][:8]}" for host, each in held.items()}
            yield path, f"{_odd_hosts(labels)}, in their {region}"

"""Lets an assertion skip the thousands of shards of an array under `fake_mesh`."""


def has_one_buffer(array: object) -> bool:
    """Says whether every shard is a slice of `np.asarray(array)`, so copies are equal.

    It takes key arrays too. False says nothing: the shards must then be read.
    """
    return getattr(getattr(array, "_base_array", array), "is_one_buffer", False) is True

"""Counts the bytes that live arrays take on each device of a pod."""

import collections
import itertools
import weakref
from collections.abc import Sequence

import jax
import numpy as np
import numpy.typing as npt

Devices = frozenset[jax.Device]


class Allocation:
    """The shards of one array: `size` bytes on each of `devices`.

    They are in use until they are freed, or nothing refers to this any more.
    """

    def __init__(self, devices: Devices, size: int, array: str, made_at: str) -> None:
        self.devices, self.size = devices, size
        self.array, self.made_at = array, made_at
        self.freed = False
        self.memory: DeviceMemory | None = None
        self.holds: list[Devices] = []

    def free(self) -> None:
        self.freed = True
        self.release()

    def release(self) -> None:
        memory, self.memory = self.memory, None
        if memory is not None:
            memory.released.append((self.devices, self.size))

    __del__ = release

    def keep_only_what_is_held(self) -> None:
        if self.memory is not None and self.holds and self.devices not in self.holds:
            kept = Devices().union(*(self.devices & each for each in list(self.holds)))
            if len(kept) < len(self.devices):
                self.memory.released.append((self.devices - kept, self.size))
                self.devices = kept


class Hold:
    """An array's use of allocations. One that outlives the others may use only part."""

    def __init__(self, allocations: Sequence[Allocation], devices: Devices) -> None:
        self._allocations, self._devices = allocations, devices
        for each in allocations:
            each.holds.append(devices)

    def __del__(self) -> None:
        for each in self._allocations:
            each.holds.remove(self._devices)
            each.keep_only_what_is_held()


class DeviceMemory:
    """The memory in use on a pod's devices. Its user keeps threads apart."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._devices = devices
        self._position = dict(zip(devices, itertools.count()))
        self._positions: dict[Devices, npt.NDArray[np.intp]] = {}
        self._used = np.zeros(len(devices), np.int64)
        self._peak = self._used.copy()
        self._live = weakref.WeakSet[Allocation]()
        # The garbage collector can release an array in the middle of any sum.
        self.released = collections.deque[tuple[Devices, int]]()

    def add(self, allocation: Allocation) -> None:
        if allocation.memory is not self and not allocation.freed:
            allocation.release()
            allocation.memory = self
            self._live.add(allocation)
            self._used[self._where(allocation.devices)] += allocation.size

    def fullest(self, devices: Devices) -> tuple[jax.Device, int]:
        """Returns the one of `devices` that holds the most, and how much."""
        while self.released:
            freed_on, size = self.released.popleft()
            self._used[self._where(freed_on)] -= size
        where = self._where(devices)
        position = where[self._used[where].argmax()]
        return self._devices[position], int(self._used[position])

    def reach(self, devices: Devices, extra: int) -> None:
        """Notes that each of `devices` held `extra` bytes more for a moment."""
        where = self._where(devices)
        self._peak[where] = np.maximum(self._peak[where], self._used[where] + extra)

    def peak(self, device: jax.Device | None = None) -> int:
        """Returns the most that a device has held; by default, that any has."""
        peaks = self._peak
        return int(peaks.max() if device is None else peaks[self._position[device]])

    def number_of(self, device: jax.Device) -> int:
        """Returns a device's place in the pod. libtpu's ids leap between slices."""
        return self._position[device]

    def held_on(self, device: jax.Device) -> list[Allocation]:
        """Returns what is alive on a device, the largest first."""
        found = [a for a in self._live if a.memory is self and device in a.devices]
        return sorted(found, key=lambda each: (-each.size, each.made_at, each.array))

    def _where(self, devices: Devices) -> npt.NDArray[np.intp]:
        if devices not in self._positions:
            positions = sorted(self._position[d] for d in devices)
            self._positions[devices] = np.array(positions, np.intp)
        return self._positions[devices]

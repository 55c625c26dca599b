"""How the replicas of a parallel map run on one device."""

from faketools import _jax
from faketools._jax.tracing import hide_frames_under

hide_frames_under(__file__)
hide_frames_under(_jax.__file__)

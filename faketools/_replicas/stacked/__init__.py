"""The engine that runs all replicas at once, as one program for one device.

The model: a value has one leading dimension for each mesh axis that it varies over, as
under nested vmaps (`values.py`). The interpreter rewrites one replica's jaxpr to act on
such values, and a collective becomes an ordinary operation on their dimensions. There
are two ways in: `program.py` runs the body of a pmap, and `whole_program.py` a jaxpr
that was written for a whole mesh.

Not its goals: nothing is differentiated, batched or checkified through the rewritten
code, since JAX has transformed the replica's jaxpr before. It does not partition
anything, so it knows no placement, communication or memory of real devices.
"""

from faketools._replicas.stacked import transforms as transforms  # Registers rules.

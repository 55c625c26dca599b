"""Real JAX processes on this machine, for `run_on_hosts` and colocated Python.

The model: a parent starts one process for each host and sends it pickled calls over
pipes. The hosts join one `jax.distributed` runtime on loopback, so their collectives
are JAX's own, over gloo. The parent takes no part in them. It keeps the time, passes
output on, finds the host that failed first, and sees that no process is left. Each
host also tells it of the multi-host programs that it starts, which is how the parent
knows that hosts disagree, or that one waits for another that has returned.

In the parent run `run`, `cluster`, `process`, `failures` and `launch_checks`; on a
host, `worker`, `launches`, `launch_reports`, `program_text` and `thread_order`; in
both, the other modules.

Non-goals: other machines, accelerators, a real network's speed or faults, hosts that
restart or join late, and any defence against the code that a host runs.
"""

"""Changes for programs of several processes, and for colocated Python."""

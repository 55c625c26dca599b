"""Reads and reloads compiled programs. It knows nothing of assertions."""

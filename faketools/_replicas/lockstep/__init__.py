"""The engine that runs one replica at a time."""

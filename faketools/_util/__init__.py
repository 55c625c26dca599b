"""Helpers that import nothing else of faketools."""

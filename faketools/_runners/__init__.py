"""Running under pytest and absl: run-wide fakes, leak checks and variants."""

"""What the engines share: the grid of replicas, and each collective."""

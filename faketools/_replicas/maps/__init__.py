"""What pmap and shard_map mean, whichever engine runs the body."""

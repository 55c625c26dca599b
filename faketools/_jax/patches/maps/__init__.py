"""Takes over pmap, shard_map and checkpoint, for the engines that run replicas."""

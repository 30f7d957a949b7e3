"""Reading a checkpoint, or making random weights, and cutting them into one rank's shard."""

"""The ways to run ranks: as MPI processes, taking turns in one process, or in loopback."""

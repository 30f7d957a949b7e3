"""Planning a rank's memory, and allocating its caches."""

"""One directory a parallel layout. Importing this package imports no target."""

"""CPU schedules: how each kind of kernel is tiled, vectorised and split into tasks for the thread pool."""

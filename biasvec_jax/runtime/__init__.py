"""The devices and the process: the mesh, sharding, start-up, signals, progress bars and random bits."""

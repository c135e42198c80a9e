"""Devices and processes: the device mesh, sharding, start-up, signals, progress bars and random numbers."""

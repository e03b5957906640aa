"""Multi-date super-resolution: registration, detector grids, and the network that fuses dates."""

"""Running T passes of a network fast: staging, tiles, devices and compilation."""

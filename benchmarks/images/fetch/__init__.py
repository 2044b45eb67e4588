"""Builds the image files of the data folder from their public sources."""

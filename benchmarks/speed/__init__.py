"""The speed of `predict` against its peers."""

"""Densities and mergeable moments: formulas on arrays, with no checks and no models."""

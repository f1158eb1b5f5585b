"""Cones: their scalings, step lengths and distances."""

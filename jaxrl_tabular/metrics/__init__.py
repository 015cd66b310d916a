"""Exact scores of a run, computed from the model."""

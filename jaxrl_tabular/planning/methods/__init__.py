"""The ways to find an optimum."""

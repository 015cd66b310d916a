"""Routines, which plan in stored models on a CPU and score policies. Nothing here imports JAX."""

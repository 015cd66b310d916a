"""The routines behind the exact metrics."""

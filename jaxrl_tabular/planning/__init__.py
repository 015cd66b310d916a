"""Exact answers from the model, each with a bound on its error."""

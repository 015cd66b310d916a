"""What the front of planning asks of an engine, and what it gets. Nothing here imports JAX."""

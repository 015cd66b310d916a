"""Every planner in plain JAX, for any storage and any device."""

"""How each of JAX's primitives is lowered."""

"""The routines for models from afterstates, whose work is that of the pairs plus the factors."""

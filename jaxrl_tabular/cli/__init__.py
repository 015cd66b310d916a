"""The `jaxrl-tabular` command: a thin layer over the library."""

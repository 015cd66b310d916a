"""Ways to find values. All but `value_iteration` are routines; see `compiler.routines`."""

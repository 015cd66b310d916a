"""Reverse mode as two more loops: one records a tape, and the other runs back over it.

JAX differentiates the step. Its `plan` parts that into a primal and a linear program, and says
what the second needs of the first. `recording` writes that to the `tape`, and `unwinding` runs the
transposed linear program, on `cotangents` that are updated in place. `reversal` makes both one step
for an engine, and `segments` bounds the tape.
"""

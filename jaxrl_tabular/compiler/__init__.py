"""Compiles a jaxpr into a native loop that runs it in each lane of a vector.

Nothing here knows of reinforcement learning.
"""

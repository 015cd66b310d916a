"""The front of planning: the public functions, their derivatives, and the choice of engine."""

"""Transitions apart from a learning run: roll-outs of a policy, and replay into a learner."""

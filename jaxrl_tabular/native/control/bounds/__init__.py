"""Proofs of how far an answer can be from the exact one."""

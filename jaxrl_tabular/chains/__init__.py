"""Markov chains: their graphs, and the one solver of (I - discount P) x = b and of its transpose.

All but `equations` is written as routines, which `compiler.routines` describes.
"""

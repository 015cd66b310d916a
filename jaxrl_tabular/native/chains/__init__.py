"""A stored model as routines read it, and Markov chains: their graphs and their equations."""

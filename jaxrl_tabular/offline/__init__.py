"""Estimates from logged experience, with no learner."""

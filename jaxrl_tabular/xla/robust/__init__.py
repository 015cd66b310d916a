"""Backups in which nature picks each pair's distribution from a set."""

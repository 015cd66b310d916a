"""Learning rules, each written once, for one run and one transition."""

"""Limits on costs, by column generation over the other planners (Dantzig and Wolfe, 1960)."""

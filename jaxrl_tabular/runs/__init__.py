"""Learning runs: what they need, and how one or a batch of them is carried out."""

"""Ways to improve values and policies. They know nothing of how their answer is proved."""

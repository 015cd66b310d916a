"""Models from other forms."""

"""Models from other forms, and back."""

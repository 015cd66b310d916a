"""What a sweep leaves on disk, and the description from which it can be run again."""

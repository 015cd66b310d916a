"""The routine behind each planner. It runs one of the `methods`, and proves one of the `bounds`."""

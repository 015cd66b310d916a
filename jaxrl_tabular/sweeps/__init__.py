"""Many runs at once, as labelled arrays."""

"""What knows nothing of MDPs: structs, checks, numerics, random numbers, the machine and files."""

"""From the IR to code for a CPU or a GPU."""

"""The one way to call a kernel."""

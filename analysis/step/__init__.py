"""The step graph and its replay."""

"""Runs the whole loop through the GPU path, in under ten minutes on one GPU, and writes one report."""

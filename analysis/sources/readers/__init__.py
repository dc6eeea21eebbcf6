"""Readers that turn each outside format into the same few tables."""

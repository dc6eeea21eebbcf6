"""Runs, captures and routing files as tables: discovery, a reader for each format, and the cache."""

"""Free exploration of a source: SQL, example queries, and the steps, ranks and layers that it holds."""

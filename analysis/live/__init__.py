"""A job as it stands now: whether it is alive, who waits for whom, and alerts."""

"""Follow a job and alert on what `diagnose` finds in it."""

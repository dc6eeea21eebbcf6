"""Questions about training itself: its curves, its memory, and whether two runs agree."""

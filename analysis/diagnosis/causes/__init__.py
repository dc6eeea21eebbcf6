"""A module for each cause: its threshold, evidence and advice. `prediction/fixes.py` measures its time."""

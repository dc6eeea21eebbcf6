"""Moved to `moescope.analysis.sources.layout`."""

from moescope.analysis.sources.layout import *  # noqa: F403

"""The old name of a cost, until its last user has changed over."""

from moescope.analysis.diagnosis.pricing import Cost

Account = Cost

"""Names come from other people's traces, and must not steer the terminal."""

import re

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

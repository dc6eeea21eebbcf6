"""Control characters. Names come from other people's traces, and must not send escape sequences to the terminal."""

import re

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

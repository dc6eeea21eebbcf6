"""Format and escape text for HTML, Plotly, Markdown and CSV. Names come from other people's traces and tokens."""

import csv
import hashlib
import html
import io
import math
import os
import re
import string
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_CODE = re.compile(r"`([^`]+)`")
_WORD_CHARACTERS = string.ascii_letters + string.digits
# The return type, the arguments, the outer namespaces, and then the innermost one.
_NEEDLESS = [
    re.compile(pattern)
    for pattern in (r"^void |\(anonymous namespace\)::|<unnamed>::", r"(?<=[\w>])\(.*", r"\b\w+::(?=\w+::)", r"\b\w+::")
]


def number(value: object) -> str:
    """Format any cell: three or four significant digits, and a dash for None."""
    match value:
        case None:
            return "–"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}" if abs(value) > 9999 else str(value)
        case float() if math.isfinite(value):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"
        case _:
            return _CONTROL.sub(" ", str(value))


def shorten(name: str, width: int = 48) -> str:
    """Drop the least informative parts of a kernel's name until it fits."""
    name = name[:4000]
    for needless in _NEEDLESS:
        name = needless.sub("", name) if len(name) > width else name
    return name if len(name) <= width else name[: width - 1] + "…"


def distinct_names(names: Sequence[str], width: int = 48) -> list[str]:
    """Shorten names, so that no two different ones read the same."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[shorten(name, width)].append(name)
    shown = {}
    for short, group in alike.items():
        for name in group:
            shown[name] = short if len(group) == 1 else _with_difference(name, group, short, width)
    times: Counter[str] = Counter()
    for name, short in shown.items():  # Those that still read the same are numbered.
        times[short] += 1
        if times[short] > 1:
            shown[name] = f"{short} ({times[short]})"
    return [shown[name] for name in names]


def _with_difference(name: str, group: Sequence[str], short: str, width: int) -> str:
    """The start of a name, and then the word at which it differs from the most similar one."""
    prefixes = [os.path.commonprefix([name, other]) for other in group if other != name]  # noqa: RUF071
    shared = max(prefixes, key=len)
    head, tail_width = short[: width // 2], width - width // 2 - 1
    start = max(len(shared.rstrip(_WORD_CHARACTERS)), len(shared) - tail_width // 2)
    difference = name[start:]
    return f"{head}…{difference if len(difference) <= tail_width else difference[: tail_width - 1] + '…'}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def label(value: object, width: int = 48) -> str:
    """For Plotly, which reads tags and entities in every string."""
    return html.escape(shorten(number(value), width), quote=False)


def hover(title: object, facts: Mapping[str, object], limit: int = 2000) -> str:
    """For Plotly: the title in full, over as many lines as it needs, and then a line for each fact that is known."""
    whole = number(title)
    if len(whole) > limit:
        whole = whole[:limit] + "…"
    lines = textwrap.wrap(whole, 90) if len(whole) > 90 else [whole]
    head = "<br>".join(html.escape(line, quote=False) for line in lines)
    known = (f"{label(key)}: {label(value, 90)}" for key, value in facts.items() if value is not None)
    return "<br>".join([f"<b>{head}</b>", *known])


def prose(sentence: str) -> str:
    """A note as HTML. Its `code` is set as code, and nothing else in it is markup."""
    return _CODE.sub(r"<code>\1</code>", html.escape(_CONTROL.sub(" ", sentence)))


def markdown(sentence: str) -> str:
    """A note as Markdown that is fit for a table's cell too. It makes no link, and no @-mention."""
    parts = _CODE.split(_CONTROL.sub(" ", sentence))
    parts[::2] = [re.sub(r"([\\`*_\[\]<>|~$&!#]|:(?=/)|(?<=www)\.|^[-+])", r"\\\1", part) for part in parts[::2]]
    parts[::2] = [part.replace("@", "@&#8203;") for part in parts[::2]]
    parts[1::2] = map(code, parts[1::2])
    return "".join(parts)


def code(name: str) -> str:
    """A name as a Markdown code span, fenced by more backticks than it holds."""
    fence = "`" * (max(map(len, re.findall("`+", name)), default=0) + 1)
    padding = " " if len(fence) > 1 else ""
    inside = _CONTROL.sub(" ", name).replace("\\|", "\\\u200b|").replace("|", "\\|") or " "
    return f"{fence}{padding}{inside}{padding}{fence}"


def spreadsheet(table: pa.Table) -> str:
    """CSV in which no cell starts a formula. Numbers stay numbers, negative ones too."""

    def guard(value: object) -> object:
        starts_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[-=+@＝＋－＠]", value)
        return f"'{value}" if starts_formula else value

    buffer = io.StringIO()
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    # Some spreadsheets split at a semicolon, which must not start a cell either.
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([guard(value) for value in row] for row in [table.column_names, *rows])
    return buffer.getvalue()

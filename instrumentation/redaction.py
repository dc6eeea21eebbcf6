"""Remove credentials from what a run stores about its program. Run folders get shared. Free of torch."""

import dataclasses
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

REMOVED = "(removed)"
MIN_SECRET_CHARS = 8  # A shorter value of the environment would match ordinary words.

_SECRET_WORDS = re.compile(
    r"secret|passw(or)?d|passphrase|credential|apikey|accesskey|privatekey|authtoken|accesstoken|webhook"
    r"|\b(pass|pwd|auth|authorization|bearer|cookies?|dsn|pat|signature)\b"
)
_ENVIRONMENT = re.compile(r"\b(env|environ|environment)( vars| variables)?$")
# Before `key` or `token`, these words show that it is a column's name or a piece of text. Any other is not trusted.
_PLAIN_KEY_OR_TOKEN = re.compile(
    r"\b(text|data|dataset|json|column|input|output|label|prompt|response|answer|metric|reward|sort|image|video|audio"
    r"|bos|eos|eod|pad|unk|sep|cls|mask|start|end|stop|special|per) (key|token)s?$"
)
_URL_SECRETS = re.compile(r"(\b[a-z][a-z0-9+]{0,15}://)(?:[^/@\s]*@)?([^?\s]*)(?:\?\S*)?")  # user:password@ and ?query
_KNOWN_SHAPES = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16}|xox[bpa]-[\w-]+)")
# What comes before a value in a command line, a header, JSON or a repr.
_NAMED = re.compile(r"""(?<![\w.-])(?:(--?[\w.-]{1,80})[ \t]+(?!-)|([\w.-]{1,80})(?:=|["']?:[ \t]+|["']:))""")
_VALUE = re.compile(r"""\s*(?:"[^"]*"|'[^']*'|(?:(?:Bearer|Basic|Token) )?[^\s"']+)""")


def without_secrets(value: Any) -> Any:
    """The value as JSON can hold it, whatever objects it is made of."""
    known = [text for name, text in os.environ.items() if len(text) >= MIN_SECRET_CHARS and _is_secret_variable(name)]
    return _clean(value, known)


def as_fields(info: Any) -> dict[str, Any]:
    """Keys for run.json. What has no fields of its own, such as an argv, stands under `info`."""
    cleaned = without_secrets({} if info is None else info)
    return cleaned if isinstance(cleaned, dict) else {"info": cleaned}


def _clean(value: Any, known: list[str]) -> Any:
    match value:
        case None | bool() | int() | float():
            return value
        case _ if value is os.environ:
            return REMOVED
        case Mapping():
            return _clean_fields(value.items(), known)
        case Namespace() | SimpleNamespace():
            return _clean_fields(vars(value).items(), known)
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value)]
            return _clean_fields(((name, getattr(value, name, None)) for name in names), known)
        case tuple() if hasattr(value, "_fields"):
            return _clean_fields(zip(value._fields, value, strict=True), known)
        case list() | tuple() | set() | frozenset():
            return _clean_items(list(value), known)
        case _:
            return _clean_text(str(value), known)


def _clean_fields(fields: Iterable[tuple[Any, Any]], known: list[str]) -> dict[str, Any]:
    return {str(name): REMOVED if _hides(str(name), value) else _clean(value, known) for name, value in fields}


def _clean_items(items: list[Any], known: list[str]) -> list[Any]:
    """In an argv a secret follows its flag, and in a pair its name."""
    cleaned = [_clean(item, known) for item in items]
    for index, (name, value) in enumerate(pairwise(items)):
        is_name = isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) and (name[0] == "-" or len(items) == 2)
        if is_name and _hides(name, value) and not str(value).startswith("--"):
            cleaned[index + 1] = REMOVED
    return cleaned


def _clean_text(text: str, known: list[str]) -> str:
    for secret in known:
        text = text.replace(secret, REMOVED)
    text = _KNOWN_SHAPES.sub(REMOVED, _URL_SECRETS.sub(r"\1\2", text))
    for named in reversed(list(_NAMED.finditer(text))):
        value = _VALUE.match(text, named.end())
        if value and not value[0].strip().isdigit() and _is_secret_name(named[1] or named[2]):
            text = text[: value.start()] + REMOVED + text[value.end() :]
    return text


def _hides(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    if isinstance(value, int | float) or (isinstance(value, str) and value.isdigit()):  # Such as `max_tokens`.
        return re.search("passw|secret", name.lower()) is not None
    return _is_secret_name(name) or _ENVIRONMENT.search(_words(name)) is not None


def _is_secret_variable(name: str) -> bool:
    return name != "PWD" and _is_secret_name(name) and not os.environ[name].startswith("/")


def _is_secret_name(name: str) -> bool:
    words = _words(name)
    is_key = re.search(r"\b(keys?|token|(api|access|auth) (key|token)s?\b.*)$", words) is not None
    return _SECRET_WORDS.search(words) is not None or (is_key and not _PLAIN_KEY_OR_TOKEN.search(words))


def _words(name: str) -> str:
    """`comet-api-key`, `COMET_API_KEY` and `cometApiKey` all give "comet api key"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()

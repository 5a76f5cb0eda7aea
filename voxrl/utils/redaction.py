"""Detection of literal secrets in settings, and their redaction from files and output."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TextIO
from urllib.parse import quote, quote_plus, unquote_plus

REDACTED = "<redacted>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(?:api|access|auth|bearer|client|licen[sc]e|private|refresh|secret|session|subscription)"
    r"_?(?:key|token)|secret|passw(?:or)?d|passphrase|credential"
    r"|(?:^|_)(?:auth|authorization|bearer|cookies?|headers|jwt|pwd)(?:_|$)"
)
# These names also have other meanings, as in `label_key: emotion` and `time_signature: 4/4`.
_AMBIGUOUS_NAME = re.compile(r"(?:key|token)(?:_|$)|(?:^|_)(?:keys|tokens|signature|sig|pass|pat)$")
_NON_SECRET_QUALIFIER = re.compile(
    r"(?:^|_)(?:label|metadata|column|field|target|sort|score|text|prompt|input|output|musical"
    r"|time|eos|bos|pad|sep|mask|unk|start|end|stop|special|max|min|num|count|limit|file|path)(?:_|$)"
)
_MUSICAL_KEY = re.compile(r"[a-g][#b♯♭]?[ _-]?(?:sharp|flat)?[ _-]?(?:maj|min)(?:or)?", re.I)
# Matches short words and numbers with separators, such as a model name.
_PLAIN_VALUE = re.compile(r"(?:(?:[A-Z]?[a-z]{1,14}|[a-z\d]{1,7}|wav2vec2|\w{1,4})(?:\W+|_|$))++")
# Matches "--api-key VALUE", "AccountKey=VALUE" and JSON members.
_ASSIGNMENT = re.compile(
    r"""((?:key|token|secret|password)["']?(?:\s?[=:]\s?|\s)["']?)([^\s"'&;,]{8,})""", re.I
)
# The prefixes of OpenAI, Hugging Face, GitHub, Slack, AWS and Google keys, and of JSON web tokens.
_KNOWN_FORMAT = re.compile(
    r"(?:sk[-_]|hf_|gh[pousr]_|xox\w-|AKIA|AIza|eyJ)[\w.-]{16,}|(?:Bearer|Basic) \S{8,}"
)
_RANDOM_TEXT = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{20}|(?:[\da-f]{4,12}-){4}", re.I)
_URL = re.compile(r"(?<![a-zA-Z])[a-zA-Z][a-zA-Z\d+]{0,15}://\S+")
_USER_INFO = re.compile(r"(?<=://)[^/?]+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&#])([^=&#]*=)?([^&#]+)")
_MIN_SECRET_LENGTH = 4  # a shorter secret would match unrelated text

type _Replacer = Callable[[str], str]
_registered_secrets: set[str] = set()


def redact_settings(settings: Any) -> Any:
    """Return a copy of nested or flattened `settings` with each secret replaced by `REDACTED`."""
    return _replace_secrets(settings, "", lambda _: REDACTED)


def omit_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return flattened `settings` without their secrets, for comparing two versions of them.

    The result does not change when a key is rotated or moved to an environment variable.
    """
    return {
        key: _URL.sub(lambda url: _remove_credentials(url[0]), value)
        if isinstance(value, str)
        else value
        for key, value in redact_settings(dict(settings)).items()
        if value != REDACTED
    }


def register_secrets(settings: Any) -> None:
    """Make `redact_text` remove the secrets in `settings`, for the rest of this process."""
    _replace_secrets(settings, "", register_secret)


def register_secret(secret: str) -> str:
    """Make `redact_text` remove `secret`, also in its URL-encoded forms. Return it unchanged."""
    for text in (secret, secret.rpartition(":")[2], secret.rpartition(" ")[2]):
        with suppress(UnicodeError):
            forms = (text, unquote_plus(text), quote(text, safe=""), quote_plus(text))
            _registered_secrets.update(form for form in forms if len(form) >= _MIN_SECRET_LENGTH)
    return secret


def redact_text(text: str) -> str:
    """Return `text` without the registered secrets."""
    for secret in sorted(_registered_secrets - {REDACTED}, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def redact_log_record(record: logging.LogRecord) -> bool:
    """A logging filter that applies `redact_text`, for any handler that a program has added."""
    record.msg, record.args = redact_text(record.getMessage()), ()
    return True


class RedactingWriter:
    """A proxy of a text stream, which applies `redact_text` to what is written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(redact_text(text))
        return len(text)


def redact_strings(value: Any) -> Any:
    """Apply `redact_text` to every string in the JSON `value`."""
    if isinstance(value, dict):
        return {key: redact_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_strings(item) for item in value]
    return redact_text(value) if isinstance(value, str) else value


def find_redacted_keys(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys of flattened `settings` whose values contain `REDACTED`."""
    return (key for key, value in settings.items() if REDACTED in str(value))


def _replace_secrets(value: Any, key: str, replace: _Replacer) -> Any:
    if isinstance(value, dict):
        return {
            name: _replace_secrets(item, f"{key}.{name}", replace) for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_replace_secrets(item, key, replace) for item in value]
    _, is_option, name = key.partition(".options.")
    if is_option and value not in (None, "") and not isinstance(value, bool):
        if _is_secret(name, str(value)):
            return replace(str(value))
        if isinstance(value, str):
            value = _ASSIGNMENT.sub(
                lambda match: match[1] + replace(match[2]) if _is_opaque(match[2]) else match[0],
                value,
            )
    if isinstance(value, str):
        return _URL.sub(lambda url: _replace_in_url(url[0], replace), value)
    return value


def _is_secret(name: str, value: str) -> bool:
    words = "_".join(_WORD.findall(name)).lower()
    if _SECRET_NAME.search(words) or _KNOWN_FORMAT.fullmatch(value):
        return True
    is_ambiguous = _AMBIGUOUS_NAME.search(words) and not _NON_SECRET_QUALIFIER.search(words)
    return bool(is_ambiguous and len(value) >= 6 and not _MUSICAL_KEY.fullmatch(value))


def _is_opaque(value: str) -> bool:
    """Return whether `value` could be a key, regardless of the name of its option."""
    is_plain = _PLAIN_VALUE.fullmatch(value) and not _RANDOM_TEXT.search(value)
    return len(value) >= 8 and (not is_plain or bool(re.search("key|secret|token", value, re.I)))


def _remove_credentials(redacted_url: str) -> str:
    address, _, query = redacted_url.replace(f"{REDACTED}@", "").partition("?")
    query = "&".join(parameter for parameter in query.split("&") if REDACTED not in parameter)
    return f"{address}?{query}" if query else address


def _replace_in_url(url: str, replace: _Replacer) -> str:
    def replace_parameter(parameter: re.Match[str]) -> str:
        name, value = parameter[1] or "", parameter[2]
        is_secret = name.lower() in ("key=", "token=") or _is_secret(name, value)
        return name + (replace(value) if is_secret or _is_opaque(unquote_plus(value)) else value)

    def replace_segment(segment: re.Match[str]) -> str:
        is_secret = _RANDOM_TEXT.search(segment[0]) or _KNOWN_FORMAT.fullmatch(segment[0])
        return replace(segment[0]) if is_secret else segment[0]

    url = _USER_INFO.sub(lambda user_info: replace(user_info[0]), url)
    origin, path, query = re.split(r"^([^/]+//[^/?#]*)([^?#]*)", url)[1:]
    if origin.lower().startswith(("http", "ws")):  # the path of a storage URI holds no secret
        path = re.sub("[^/]+", replace_segment, path)
    return origin + path + _PARAMETER.sub(replace_parameter, query)

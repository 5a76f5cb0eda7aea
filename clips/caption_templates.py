"""Templates for captions that `clips.captions` can parse, and text normalization."""

import re

from clips.types import Span

_QUOTED_SENTENCE_END = re.compile(r"""[.!?…。！？]['"]$""")  # noqa: RUF001


def format_speech(voice: str, transcript: str, span: Span | None = None) -> str:
    """Return a clause in which `voice` says `transcript`, during `span` if it is given."""
    return f"{_lowercase_first_letter(voice)} says: {quote_text(transcript)}{format_span(span)}"


def format_sound(label: str, span: Span | None = None) -> str:
    """Return a clause that describes the sound `label`, during `span` if it is given."""
    label = re.sub(r"^(the )?sounds? of ", "", label.strip(" ."), flags=re.IGNORECASE)
    return f"the sound of {_lowercase_first_letter(label)}{format_span(span)}"


def format_span(span: Span | None) -> str:
    """Return `span` as a parenthesized suffix, or an empty string if it is None."""
    return f" (from {span[0]:g}s to {span[1]:g}s)" if span else ""


def format_caption(body: str, duration: float | None = None) -> str:
    """Return `body` as a sentence, prefixed with the total `duration` if it is given."""
    prefix = f"Total duration {duration:g}s. " if duration else ""
    period = "" if _QUOTED_SENTENCE_END.search(body) else "."
    return f"{prefix}{body[0].upper()}{body[1:]}{period}"


def quote_text(text: str) -> str:
    """Enclose `text` in quote marks that no character of `text` can close."""
    content = " ".join(text.translate(str.maketrans(dict.fromkeys('"“”„«»', "'"))).split())
    return f'"{content}"' if set(content) & set("'‘’") else f"'{content}'"


def normalize_text(text: str) -> str:
    """Return the case-folded words of `text` without punctuation, joined by single spaces."""
    return " ".join(re.findall(r"\w+", re.sub("['’]", "", text.casefold())))


def _lowercase_first_letter(text: str) -> str:
    """Convert the first letter to lowercase, unless it starts an acronym, as in "TV static"."""
    return text if text[1:2].isupper() else text[:1].lower() + text[1:]

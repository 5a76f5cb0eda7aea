"""The prompts that a built-in reward scores, determined without loading its model."""

from collections.abc import Callable, Sequence
from functools import cache

from clips import Prompt
from rewards.registry import BUILTIN_REWARDS, WHISPER_REWARDS, RewardSpec


def count_applicable_prompts(spec: RewardSpec, prompts: Sequence[Prompt]) -> int | None:
    """Return how many `prompts` the reward scores, or None for a custom reward."""
    names = {target: name for name, target in BUILTIN_REWARDS.items()}
    if spec.target not in names:
        return None
    return sum(map(bool, map(_get_predicate(names[spec.target], spec), prompts)))


def _get_predicate(name: str, spec: RewardSpec) -> Callable[[Prompt], object]:
    if name in WHISPER_REWARDS:
        from rewards.wer import TEXT_NORMALIZERS, has_reference_words, normalize_whisper_words
        from voxrl.models.whisper_languages import parse_language

        language = spec.options.get("language", "en")
        language = language and parse_language(language)
        normalizer = TEXT_NORMALIZERS.get(spec.options.get("scoring", ""), normalize_whisper_words)
        # Normalizing takes about a millisecond per transcript, and one word usually decides. The
        # English rules delete the most words.
        has_tokens = cache(lambda word: bool(normalizer(word, "en")))
        return lambda prompt: (
            any(map(has_tokens, prompt.transcript.split()))
            or has_reference_words(prompt, language, normalizer)
        )
    predicates: dict[str, Callable[[Prompt], object]] = {
        **dict.fromkeys(("semantic", "pe_av", "aesthetic"), lambda prompt: True),
        **dict.fromkeys(("temporal", "pe_a_frame"), lambda prompt: prompt.intervals),
        "emotion": lambda prompt: prompt.attributes,
        "speaker_similarity": lambda prompt: prompt.reference or prompt.reference_source,
    }
    return predicates[name]

"""The handler of `voxrl check-policy`. It imports lazily, as those in commands.py do."""

import re
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from voxrl.utils.errors import VoxrlError


def run_check_policy(args: Namespace) -> None:
    """Run `voxrl check-policy`, which prints a line for each check, and raises if one fails."""
    from clips.prompt_files import read_prompts
    from clips.reference_loading import load_references
    from policy.adapters import ADAPTERS
    from policy.config import SamplerSettings
    from policy.contract_check import DEFAULT_PROMPTS, Status, check_policy
    from policy.loading import PolicySettings, load_policy_source
    from voxrl.orchestrator.recipe_loader import load_recipe
    from voxrl.utils.plugins import parse_plugin_path
    from voxrl.utils.redaction import redact_text
    from voxrl.utils.settings import Settings

    class CheckSettings(Settings):
        options: dict[str, Any] = {}
        sampler: SamplerSettings = SamplerSettings()

    settings = load_recipe(CheckSettings, "check-policy", None, args.overrides)
    prompts = read_prompts(args.prompts) if args.prompts else list(DEFAULT_PROMPTS)
    reference = args.policy
    is_name = reference in ADAPTERS or re.fullmatch(r"(?!builtin:)[\w.]+:[\w.]+", reference)
    if parse_plugin_path(reference) or (is_name and not Path(reference).exists()):
        reference = PolicySettings(use=reference, options=settings.options)
    elif reference.endswith(".py"):
        raise VoxrlError(f"name the FlowPolicy subclass to check, as in {reference}:MyPolicy.")
    elif settings.options:
        raise VoxrlError("options.* needs FILE.py:NAME, MODULE:NAME or an adapter's name.")
    source = load_policy_source(reference).with_sampler(settings.sampler)
    policy = source.create_policy()
    prompts = load_references(prompts) if policy.uses_reference else prompts
    try:
        policy.validate_prompts(prompts)
    except VoxrlError as error:
        if args.prompts:
            raise
        raise VoxrlError(f"cannot use the default prompts, so add --prompts. {error}") from error
    counts: Counter[Status] = Counter()
    for result in check_policy(source, prompts):
        print(redact_text(f"{result.status:<13}{result.name:<20}{result.message}"), flush=True)
        counts[result.status] += 1
    if counts[Status.FAIL]:
        raise VoxrlError(f"{counts[Status.FAIL]} of {counts.total()} checks failed.")
    print(", ".join(f"{count} {status}" for status, count in counts.items()))

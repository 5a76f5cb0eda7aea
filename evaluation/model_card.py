"""The README.md of an exported policy. It is published, so it has no paths, URLs or options."""

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData, constants

from evaluation.conclusion import format_result
from evaluation.result import EvaluationResult
from policy.trust import TRUST_VARIABLE

MODEL_CARD_FILENAME = "README.md"
_TRUST_NOTICE = f"Loading it runs `policy.py`. Read that file, then set `{TRUST_VARIABLE}=1`."
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def render_model_card(
    name: str,
    step: int | None,
    config: Mapping[str, Any],
    evaluation: EvaluationResult | None,
    has_code: bool,
) -> str:
    """Describe the policy `name`, which is `step` of the run whose resolved recipe is `config`."""
    is_pretraining, base_model = "corpora" in config, _find_hub_id(config.get("policy"))
    metadata = ModelCardData(
        library_name="voxrl",
        pipeline_tag="text-to-audio",
        tags=["flow-matching", *([] if is_pretraining else ["reinforcement-learning"])],
        base_model=base_model,
    )
    method = "supervised flow matching" if is_pretraining else "reinforcement learning"
    usage = f'import voxrl\n\nclip = voxrl.load_policy("OWNER/{name}").generate("A caption.")'
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        "# " + re.sub(r"[^\w .-]", "", name),
        f"An audio flow-matching model, trained with voxrl by {method}. The licenses of its base "
        "model and of its training data may restrict its use.",
        "## Usage",
        _format_code_block(usage),
        *([_TRUST_NOTICE] if has_code else []),
        "## Training",
        _format_code_block(yaml.safe_dump(_summarize_recipe(step, config), sort_keys=False)),
    ]
    if evaluation and evaluation.metrics:
        overlap_count = evaluation.trained_on
        overlap = f" {overlap_count} of them were also trained on." if overlap_count else ""
        sections += [
            "## Evaluation",
            f"The initial policy (before) and this one (after), on the test prompts.{overlap}",
            _format_code_block(format_result(evaluation.metrics)),
        ]
    return "\n\n".join(sections) + "\n"


def _summarize_recipe(step: int | None, config: Mapping[str, Any]) -> dict[str, Any]:
    rollout = config.get("rollout", {})
    summary = {
        "step": step,
        "initial_policy": _describe_plugin(config.get("policy")),
        "algorithm": _describe_plugin(config.get("algorithm", rollout and "nft")),
        "reward_weights": {
            name: reward["weight"] for name, reward in config.get("rewards", {}).items()
        },
        **{key: rollout.get(key) for key in ("prompts_per_step", "group_size")},
        "batch_size": config.get("batch_size"),
        "learning_rate": config.get("optimizer", {}).get("learning_rate"),
        "lora": config.get("lora"),
    }
    return {key: value for key, value in summary.items() if value not in (None, {})}


def _describe_plugin(reference: Any) -> str | None:
    if not reference:
        return None
    name = reference["use"] if isinstance(reference, dict) else reference
    return _find_hub_id(reference) or Path(name.partition("?")[0]).name


def _find_hub_id(policy: Any) -> str | None:
    """A relative path has the same form, so only an id in the Hub's local cache is accepted."""
    name = policy.get("options", {}).get("model") if isinstance(policy, dict) else policy
    if not (isinstance(name, str) and _HUB_ID_PATTERN.fullmatch(name)):
        return None
    cache_directory = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    return name if (cache_directory / "snapshots").is_dir() else None


def _format_code_block(text: str) -> str:
    """Markdown shows indented text verbatim, so a name in it cannot become markup."""
    return textwrap.indent(text.rstrip(), "    ")

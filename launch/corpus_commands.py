"""The handlers of the `voxrl corpus` commands. They import lazily."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

logger = logging.getLogger("voxrl")


def run_simulate(args: Namespace) -> None:
    """Run `voxrl corpus simulate`."""
    from corpus.jobs import CLIPS_FILENAME
    from corpus.simulate import SimulateSettings, simulate_corpus

    _run_corpus_job(args, "simulate", SimulateSettings, simulate_corpus, args.speech, args.sounds)
    _write_summary(args.out, [args.out / CLIPS_FILENAME])


def run_curate(args: Namespace) -> None:
    """Run `voxrl corpus curate`."""
    from corpus.curate import CurateSettings, curate_corpus
    from corpus.jobs import CLIPS_FILENAME

    # A shell glob such as *.wav expands to further recordings, which are parsed as overrides.
    extra_paths = dict.fromkeys(
        argument for argument in args.overrides if "=" not in argument or os.path.lexists(argument)
    )
    args.overrides = [argument for argument in args.overrides if argument not in extra_paths]
    _run_corpus_job(
        args, "curate", CurateSettings, curate_corpus, [args.recordings, *map(Path, extra_paths)]
    )
    _write_summary(args.out, [args.out / CLIPS_FILENAME])


def run_encode(args: Namespace) -> None:
    """Run `voxrl corpus encode`."""
    from corpus.encode import EncodeSettings, encode_corpus
    from corpus.round_trip import read_round_trip
    from corpus.shards import list_shards

    _run_corpus_job(args, "encode", EncodeSettings, encode_corpus, args.clips, args.like)
    tables = [shard.with_suffix(".jsonl") for shard in list_shards(args.out)]
    _write_summary(args.out, tables, read_round_trip(args.out))


def run_prompts(args: Namespace) -> None:
    """Run `voxrl corpus prompts`."""
    from corpus.prompt_sets import PROMPTS_FILENAME, PromptSetSettings, build_prompt_set

    _run_corpus_job(
        args, "prompt-sets", PromptSetSettings, build_prompt_set, args.pools, args.held_out
    )
    _write_summary(args.out, [args.out / PROMPTS_FILENAME])


def _run_corpus_job(
    args: Namespace, kind: str, schema: type, job: Callable[..., None], *inputs: Any
) -> None:
    from voxrl.orchestrator.corpus_executor import open_ray_data_executor
    from voxrl.orchestrator.recipe_loader import load_recipe

    args.out = args.out.expanduser()
    settings: Any = load_recipe(schema, kind, args.recipe, args.overrides)
    with open_ray_data_executor(settings.workers) as executor:
        job(*inputs, args.out, settings, executor)


def _write_summary(output_directory: Path, tables: Iterable[Path], round_trip: Any = None) -> None:
    from corpus.jobs import REJECTED_FILENAME
    from evaluation.corpus_summary import SUMMARY_FILENAME, write_summary
    from voxrl.utils.jsonl import read_jsonl

    summary_path = output_directory / SUMMARY_FILENAME
    if os.path.lexists(summary_path):  # either this job's, which is current, or a user's file
        logger.info("kept the existing %s; delete it to have it written again", summary_path)
        return
    rejected = read_jsonl(output_directory.glob(REJECTED_FILENAME))
    logger.info(
        "open %s", write_summary(output_directory, read_jsonl(tables), rejected, round_trip)
    )

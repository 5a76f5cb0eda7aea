"""The command handlers. They import lazily, so that lightweight commands start quickly."""

import itertools
import json
import os
import re
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import voxrl
from voxrl.utils.errors import VoxrlError


def run_train(args: Namespace) -> None:
    """Run `voxrl train` or `voxrl demo`, and print the comparison on the test prompts."""
    if args.dry_run:
        from voxrl.orchestrator.dry_run import describe_training
        from voxrl.orchestrator.recipes import load_train_recipe

        print(describe_training(load_train_recipe(args.recipe, args.overrides), args.out))
        return
    result = voxrl.train(args.recipe, args.overrides, output_directory=args.out)
    if result.evaluation and result.evaluation.metrics:
        print(result.evaluation)


def run_pretrain(args: Namespace) -> None:
    """Run `voxrl pretrain`."""
    if args.dry_run:
        from voxrl.orchestrator.dry_run import describe_pretraining
        from voxrl.orchestrator.recipes import load_pretrain_recipe

        print(describe_pretraining(load_pretrain_recipe(args.recipe, args.overrides), args.out))
        return
    voxrl.pretrain(args.recipe, args.overrides, output_directory=args.out)


def run_export(args: Namespace) -> None:
    """Run `voxrl export`."""
    voxrl.export(args.directory, output_directory=args.output, step=args.step)


def run_generate(args: Namespace) -> None:
    """Run `voxrl generate`, for one caption or for a prompt file."""
    from clips.audio import AUDIO_SUFFIXES, check_audio_suffix
    from clips.captions import parse_prompt
    from clips.prompt_files import read_prompts
    from clips.reference_loading import load_reference

    reference = None
    if args.reference_audio:
        reference = load_reference(args.reference_audio.expanduser(), args.reference_text or "")
    elif args.reference_text is not None:
        raise VoxrlError("--reference-text needs --reference-audio, the recording it transcribes.")
    is_prompt_file = os.path.isfile(args.caption)  # noqa: PTH113 (Path raises on a long caption)
    if is_prompt_file:
        if args.stream or args.output.suffix.lower() in AUDIO_SUFFIXES or str(args.output) == "-":
            raise VoxrlError("for a prompt file, give -o a directory, and omit --stream.")
        prompts = read_prompts(Path(args.caption), args.duration)
    else:
        if re.fullmatch(r"\S+\.(csv|tsv|jsonl?|txt|lst)", args.caption, re.IGNORECASE):
            raise VoxrlError(f"{args.caption}: No such file. Check its path.")
        prompts = [parse_prompt(args.caption, duration=args.duration)]
        if str(args.output) != "-":
            check_audio_suffix(args.output)
        elif sys.stdout.isatty():
            raise VoxrlError("-o - writes raw audio. Pipe it to a player, or name a file.")
    from policy.loading import load_policy_source
    from policy.policy import Policy, validate_realization
    from policy.realization import Realization
    from voxrl.orchestrator.generate import (
        GenerateSettings,
        attach_references,
        check_output_is_new,
        write_clip,
        write_clip_table,
    )
    from voxrl.orchestrator.recipe_loader import load_recipe

    if not args.overwrite:
        check_output_is_new(args.output, len(prompts) if is_prompt_file else None)
    settings = load_recipe(GenerateSettings, "generate", None, args.overrides)
    source = load_policy_source(args.policy).with_sampler(settings.sampler)
    realization = Realization(args.realization_seed, args.valence, args.arousal, args.dominance)
    validate_realization(source, realization)
    flow_policy = source.create_policy()
    prompts = attach_references(prompts, flow_policy, reference)
    flow_policy.validate_prompts(prompts)
    policy = Policy(source)
    if is_prompt_file:
        write_clip_table(policy, prompts, args.seed, realization, args.output, settings.batch_size)
    else:
        write_clip(policy, prompts[0], args.seed, realization, args.output, args.stream)


def run_score(args: Namespace) -> None:
    """Run `voxrl score`, which prints a JSON line for each clip."""
    stdout = sys.stdout

    def print_scores(scores: voxrl.ClipScores) -> None:
        print(json.dumps(asdict(scores), ensure_ascii=False), file=stdout, flush=True)

    with redirect_stdout(sys.stderr):  # keeps a reward's output out of the JSON lines
        voxrl.score(args.clips, args.recipe, args.overrides, callback=print_scores)


def run_evaluate(args: Namespace) -> None:
    """Run `voxrl evaluate`, and print its metrics."""
    result = voxrl.evaluate(
        args.policy,
        args.recipe,
        args.overrides,
        prompts=args.prompts,
        output_directory=args.out,
        against=args.against,
        reference=args.reference,
    )
    print(result)


def run_report(args: Namespace) -> None:
    """Run `voxrl report`: write a report, a comparison or a listening test, or read ratings."""
    from evaluation.comparison import format_table
    from evaluation.listening_test import aggregate_ratings, write_listening_test
    from evaluation.report import write_report
    from evaluation.run_comparison import COMPARISON_FILENAME, write_comparison
    from voxrl.orchestrator.run_header import is_run_directory
    from voxrl.utils.storage import Storage

    runs = list(map(Storage, dict.fromkeys(args.directories)))
    for run in itertools.filterfalse(is_run_directory, runs):
        raise VoxrlError(
            f"{run.location} has no results. Specify the --out of train, pretrain or evaluate."
        )
    if len(runs) > 1 or args.output:
        if args.listening_test or args.ratings:
            raise VoxrlError("--listening-test and --ratings take one directory, and no -o.")
        file = (args.output or Path(COMPARISON_FILENAME)).expanduser()
        print(f"{write_comparison(runs, file)}\n\n{file}")
    elif args.listening_test:
        print(write_listening_test(runs[0]))
    elif args.ratings:
        print(format_table(aggregate_ratings(runs[0], args.ratings)))
        write_report(runs[0])
    else:
        print(write_report(runs[0]))


def run_prompts(args: Namespace) -> None:
    """Run `voxrl prompts`, which prints a JSON line for each prompt."""
    from clips.prompt_files import read_prompts

    for prompt in read_prompts(args.file):
        parsed_fields = {name: getattr(prompt, name) for name in ("id", "caption", "duration")}
        parsed_fields["speech"] = [asdict(utterance) for utterance in prompt.speech]
        if source := prompt.reference_source:
            parsed_fields |= {"reference_audio": str(source.path), "reference_text": source.text}
        print(json.dumps(parsed_fields, ensure_ascii=False))

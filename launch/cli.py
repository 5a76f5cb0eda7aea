"""The `voxrl` command line: its arguments, and its entry point."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from clips.attributes import ATTRIBUTES
from launch import commands, corpus_commands, policy_commands
from launch.terminal import configure_streams, is_output_closed
from voxrl import __version__
from voxrl.runtime.cluster import configure_ray
from voxrl.runtime.memory import OUT_OF_MEMORY_HINT, is_out_of_memory
from voxrl.utils.builtin_files import resolve_prompt_path
from voxrl.utils.errors import VoxrlError
from voxrl.utils.process import configure_process
from voxrl.utils.redaction import register_secrets

type Handler = Callable[[argparse.Namespace], None]
_OUT_HELP = "an output directory or storage URI; repeating the command resumes the run"
_POLICY_HELP = "a policy, run or checkpoint directory, a storage URI, a hub id or a built-in policy"
_DRY_RUN_HELP = "print the resolved recipe and what it would run, without writing or loading"
_PROMPTS_HELP = "a prompt file, or a built-in one such as starter-test"


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. It sets `run` to the command's handler."""
    parser = argparse.ArgumentParser(
        "voxrl", description="Post-train text-to-audio flow models with reinforcement learning."
    )
    parser.add_argument("--version", action="version", version=f"voxrl {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    _add_training_commands(subparsers)
    _add_generate_command(subparsers)
    _add_evaluation_commands(subparsers)
    _add_check_policy_command(subparsers)
    prompts = _add_command(subparsers, "prompts", commands.run_prompts, "print the parsed prompts")
    prompts.add_argument("file", type=resolve_prompt_path, help=_PROMPTS_HELP)
    corpus = subparsers.add_parser("corpus", help="prepare training data")
    _add_corpus_commands(corpus.add_subparsers(metavar="COMMAND", required=True))
    return parser


def _add_training_commands(subparsers: Any) -> None:
    demo = _add_command(subparsers, "demo", commands.run_train, "post-train the starter policy")
    demo.set_defaults(recipe="demo")
    demo.add_argument("--out", default="runs/demo", help=f"{_OUT_HELP} (default: %(default)s)")
    demo.add_argument("--dry-run", action="store_true", help=_DRY_RUN_HELP)
    _add_overrides_argument(demo)
    for name, handler, summary in (
        ("train", commands.run_train, "post-train a policy by reinforcement learning"),
        ("pretrain", commands.run_pretrain, "train a policy by supervised flow matching"),
    ):
        parser = _add_command(subparsers, name, handler, summary)
        parser.add_argument("recipe", help="a YAML file, or a built-in recipe such as starter")
        parser.add_argument("--out", help=f"{_OUT_HELP} (required, except with --dry-run)")
        parser.add_argument("--dry-run", action="store_true", help=_DRY_RUN_HELP)
        _add_overrides_argument(parser)

    export = _add_command(
        subparsers, "export", commands.run_export, "write a run's policy with a model card"
    )
    export.add_argument("directory", help="the --out of train or pretrain")
    export.add_argument("--step", type=int, help="a checkpoint's step (default: the run's result)")
    export.add_argument("-o", "--output", required=True, help="a new directory or storage URI")


def _add_generate_command(subparsers: Any) -> None:
    parser = _add_command(subparsers, "generate", commands.run_generate, "generate audio clips")
    parser.add_argument("caption", help="a caption, or a prompt file")
    output_help = (
        "an audio file; - for raw 16-bit PCM at the policy's rate; a directory for a prompt file"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help=output_help)
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")
    parser.add_argument("--policy", default="builtin:starter", help=_POLICY_HELP)
    parser.add_argument("--duration", type=float, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stream", action="store_true", help="write each chunk when it is final")
    cloning = parser.add_argument_group("voice cloning, for a policy such as F5-TTS")
    reference_help = "a recording of the voice; for a prompt file, the default of its rows"
    cloning.add_argument("--reference-audio", type=Path, metavar="FILE", help=reference_help)
    cloning.add_argument("--reference-text", metavar="TEXT", help="the recording's transcript")
    controls = parser.add_argument_group("emotion and prosody, for a policy such as `expressive`")
    for name in ATTRIBUTES:
        controls.add_argument(
            f"--{name}", type=float, metavar="OFFSET", help="in standard deviations"
        )
    controls.add_argument("--realization-seed", type=int, metavar="SEED", help="default: --seed")
    _add_overrides_argument(parser)


def _add_evaluation_commands(subparsers: Any) -> None:
    score = _add_command(subparsers, "score", commands.run_score, "print each clip's rewards")
    score.add_argument("clips", type=Path, help="a table with the columns audio and caption")
    score.add_argument("--recipe", default="brief", help="the train recipe whose rewards to use")
    _add_overrides_argument(score)

    evaluate = _add_command(
        subparsers, "evaluate", commands.run_evaluate, "evaluate a policy, or compare two"
    )
    evaluate.add_argument("policy", help=f"{_POLICY_HELP}; or a directory of any system's clips")
    evaluate.add_argument("--prompts", type=resolve_prompt_path, required=True, help=_PROMPTS_HELP)
    evaluate.add_argument("--against", metavar="POLICY", help="the baseline, named in the same way")
    reference_help = "ground-truth recordings of the prompts, for distribution metrics"
    evaluate.add_argument("--reference", type=Path, metavar="DIR", help=reference_help)
    recipe_help = "a YAML file, paper or seed-tts; or a train recipe, whose rewards are used"
    evaluate.add_argument("--recipe", default="default", help=recipe_help)
    evaluate.add_argument("--out", required=True, help="a new output directory or storage URI")
    _add_overrides_argument(evaluate)

    report = _add_command(
        subparsers, "report", commands.run_report, "write a run's report, or compare runs"
    )
    directory_help = "the --out of train, pretrain or evaluate; several are compared"
    report.add_argument("directories", nargs="+", metavar="directory", help=directory_help)
    comparison_help = "the page of a comparison (default: comparison.html)"
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help=comparison_help)
    modes = report.add_mutually_exclusive_group()
    modes.add_argument(
        "--listening-test", action="store_true", help="write a blind listening test for raters"
    )
    modes.add_argument(
        "--ratings", type=Path, nargs="+", metavar="FILE", help="aggregate the raters' files"
    )


def _add_check_policy_command(subparsers: Any) -> None:
    parser = _add_command(
        subparsers, "check-policy", policy_commands.run_check_policy, "check a FlowPolicy subclass"
    )
    parser.add_argument("policy", help=f"FILE.py:NAME or MODULE:NAME; or {_POLICY_HELP}")
    parser.add_argument("--prompts", type=resolve_prompt_path, help=_PROMPTS_HELP)
    _add_overrides_argument(parser)


def _add_corpus_commands(subparsers: Any) -> None:
    def add_corpus_command(name: str, handler: Handler, summary: str) -> argparse.ArgumentParser:
        parser = _add_command(subparsers, name, handler, summary)
        out_help = "a new output directory; repeating the command resumes the job"
        parser.add_argument("--out", type=Path, required=True, help=out_help)
        parser.add_argument("--recipe", help="a YAML file of settings, or a built-in recipe")
        return parser

    repeated: dict[str, Any] = {"type": Path, "action": "append", "default": [], "metavar": "PATH"}
    format_help = "a table or dataset directory with {}; may be repeated".format
    simulate = add_corpus_command(
        "simulate", corpus_commands.run_simulate, "mix speech and sounds into captioned clips"
    )
    simulate.add_argument("--speech", required=True, help=format_help("audio and text"), **repeated)
    simulate.add_argument(
        "--sounds", required=True, help=format_help("audio and label"), **repeated
    )

    curate = add_corpus_command(
        "curate", corpus_commands.run_curate, "segment recordings into clips, and caption them"
    )
    curate.add_argument("recordings", type=Path, help="audio files, directories or tables")

    encode = add_corpus_command(
        "encode", corpus_commands.run_encode, "encode clips into shards of latents"
    )
    encode.add_argument("clips", type=Path, help="a clip table, or a directory that has one")
    encode.add_argument("--like", help="use the codec of this corpus or policy, without fitting")

    prompts = add_corpus_command(
        "prompts", corpus_commands.run_prompts, "build a prompt set from captions or new scenes"
    )
    repeated["type"] = resolve_prompt_path
    prompts.add_argument("--from", dest="pools", help=format_help("captions to sample"), **repeated)
    prompts.add_argument("--held-out", help=format_help("prompts to exclude"), **repeated)

    for parser in (simulate, curate, encode, prompts):
        _add_overrides_argument(parser)


def _add_command(
    subparsers: Any, name: str, handler: Handler, summary: str
) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=handler)
    return parser


def _add_overrides_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="settings to override"
    )


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line, in which `key=value` overrides may come before or after options."""
    parser = build_parser()
    # argparse stops filling a list of positional arguments at the first option.
    args, extras = parser.parse_known_args(argv)
    if extras and ("overrides" not in args or any(extra.startswith("-") for extra in extras)):
        parser.error(f"unrecognized arguments: {' '.join(extras)}")
    if "dry_run" in args and not (args.out or args.dry_run):
        parser.error("the following arguments are required: --out")
    args.overrides = [*getattr(args, "overrides", []), *extras]
    return args


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. Report an expected error in one line, without a traceback."""
    configure_streams()
    for argument in sys.argv[1:] if argv is None else argv:  # usage errors repeat the arguments
        key, _, value = argument.partition("=")
        register_secrets([argument, {key: value}])
    args = parse_arguments(argv)
    configure_ray()
    configure_process()
    try:
        args.run(args)
    except (VoxrlError, OSError) as error:
        if isinstance(error, BrokenPipeError) and is_output_closed():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return
        sys.exit(f"voxrl: {getattr(error, 'cause', error)}")  # Ray wraps a worker's error
    except KeyboardInterrupt:
        sys.exit(130)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(f"voxrl: out of memory. {OUT_OF_MEMORY_HINT}")

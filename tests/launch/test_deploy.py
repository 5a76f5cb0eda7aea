"""Checks of the files in launch/deploy that do not require a cloud provider."""

import importlib.metadata
import shlex

import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from launch.cli import parse_arguments
from tests.helpers.process import REPOSITORY_ROOT
from voxrl.orchestrator.config import TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe


def read_deploy_file(name):
    return yaml.safe_load((REPOSITORY_ROOT / "launch/deploy" / name).read_text())


def test_cluster_config_matches_ray_schema_and_uses_token_authentication():
    config = prepare_config(read_deploy_file("cluster.yaml"))
    validate_config(config)
    assert config.get("auth_mode", "token") == "token"


def test_rayjob_has_valid_entrypoint_and_runtime_environment():
    job_spec = read_deploy_file("rayjob.yaml")["spec"]
    args = parse_arguments(shlex.split(job_spec["entrypoint"])[1:])
    recipe = load_recipe(TrainRecipe, "train", args.recipe, args.overrides)
    assert (recipe.policy, recipe.rollout.workers) == ("s3://BUCKET/sft", (8, 32))
    runtime_environment = RuntimeEnv(**yaml.safe_load(job_spec["runtimeEnvYAML"]))
    assert runtime_environment == read_deploy_file("runtime-env.yaml")


def test_images_have_the_installed_ray_and_the_required_python():
    ray_version = read_deploy_file("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"]
    assert ray_version.split(".")[:2] == importlib.metadata.version("ray").split(".")[:2]
    python_tag = "py" + (REPOSITORY_ROOT / ".python-version").read_text().strip().replace(".", "")
    image = f"rayproject/ray:{ray_version}-{python_tag}-gpu"
    assert read_deploy_file("cluster.yaml")["docker"]["image"] == image
    assert f"FROM {image}" in (REPOSITORY_ROOT / "launch/deploy/rayjob.yaml").read_text()

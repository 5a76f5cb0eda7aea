"""Loading recipes: inheritance, overrides, relative paths and error messages."""

import numpy as np
import pytest

from corpus.prompt_sets import PromptSetSettings
from corpus.simulate import SimulateSettings
from tests.helpers.process import SMOKE_RECIPE
from voxrl.orchestrator.config import EvaluateRecipe, PretrainRecipe, TrainRecipe
from voxrl.orchestrator.recipe_loader import load_recipe
from voxrl.orchestrator.recipes import load_evaluate_recipe
from voxrl.utils.builtin_files import CONFIGS_DIRECTORY
from voxrl.utils.errors import VoxrlError
from voxrl.utils.settings import flatten_dict

SCHEMAS = {
    "evaluate": EvaluateRecipe,
    "train": TrainRecipe,
    "pretrain": PretrainRecipe,
    "prompt-sets": PromptSetSettings,
    "simulate": SimulateSettings,
}
# The settings that a built-in recipe requires from the command line.
REQUIRED_OVERRIDES = {
    "train/paper": ["policy=p", "prompts=p"],
    "train/custom-reward": ["rewards.mine.use=mine.py:score"],
    "train/f5-tts": ["prompts=p"],
    "train/stable-audio-3": ["policy=p"],
    "pretrain/starter": ["corpora.scenes.path=c", "corpora.speech.path=s"],
    "pretrain/expressive": ["corpora.varied.path=c"],
    "pretrain/paper": ["corpora.simulated.path=c"],
    "pretrain/paper-blend": ["corpora.simulated.path=c", "corpora.real.path=r", "policy=p"],
}


def load_train_recipe(name="brief", *overrides):
    return load_recipe(TrainRecipe, "train", str(name), overrides)


@pytest.mark.parametrize(
    "file",
    sorted(CONFIGS_DIRECTORY.glob("*/*.yaml")),
    ids=lambda file: f"{file.parent.name}/{file.stem}",
)
def test_builtin_recipe_loads(file):
    kind = file.parent.name
    overrides = REQUIRED_OVERRIDES.get(f"{kind}/{file.stem}", [])
    assert isinstance(load_recipe(SCHEMAS[kind], kind, file.stem, overrides), SCHEMAS[kind])


def test_overrides_change_add_and_remove_settings():
    recipe = load_train_recipe(
        "brief",
        "optimizer.learning_rate=1e-4",
        "rollout.workers=2-5",
        "rewards.aesthetic=null",
        "rewards.custom.use=a:b",
    )
    assert (recipe.optimizer.learning_rate, recipe.rollout.workers) == (1e-4, (2, 5))
    assert list(recipe.rewards) == ["semantic", "temporal", "linguistic", "custom"]
    assert recipe.prompts.is_file()


def test_default_aesthetic_weight_is_below_the_reward_hacking_threshold():
    overrides = ["rewards.aesthetic={}", "rewards.other.use=aesthetic", "rewards.semantic={}"]
    weights = load_train_recipe(SMOKE_RECIPE, *overrides).reward_weights
    assert weights == {"quiet": 1, "aesthetic": 0.005, "other": 0.005, "semantic": 1}


def test_builtin_model_settings_are_dropped_when_policy_is_set():
    overrides = [*REQUIRED_OVERRIDES["pretrain/starter"], "policy=p", "model.backbone.heads=8"]
    model = load_recipe(PretrainRecipe, "pretrain", "starter", overrides).model
    explicit_settings = model.model_dump(exclude_unset=True)
    assert flatten_dict(explicit_settings) == {"backbone.heads": 8}


def test_builtin_held_out_prompts_are_dropped_when_training_prompts_change(tmp_path):
    def load_held_out_names(*arguments):
        recipe = load_train_recipe(*arguments)
        sections = recipe.guard, recipe.held_out
        return [section.prompts and section.prompts.stem for section in sections]

    (prompt_file := tmp_path / "p.txt").touch()
    (tmp_path / "r.yaml").write_text("extends: starter\nprompts: p.txt\nguard: {prompts: p.txt}")
    assert load_held_out_names("starter", "steps=3") == ["starter-validation", "starter-test"]
    assert load_held_out_names("starter", f"prompts={prompt_file}") == [None, None]
    assert load_held_out_names(tmp_path / "r.yaml") == ["p", None]
    overrides = [
        f"prompts={prompt_file}",
        f"guard={{prompts: {prompt_file}}}",
        "held_out.prompts=starter-test",
    ]
    assert load_held_out_names("starter", *overrides) == ["p", "starter-test"]


def test_load_recipe_resolves_relative_paths_and_does_not_interpolate(tmp_path):
    (tmp_path / "p.txt").touch()
    (tmp_path / "custom.py").touch()
    (tmp_path / "r.yaml").write_text(
        "extends: demo\nprompts: p.txt\n"
        "rewards:\n  custom: {use: 'custom.py:f', options: {a: '${oc.env:HOME}'}}\n"
    )
    recipe = load_train_recipe(tmp_path / "r.yaml")
    assert recipe.prompts == tmp_path / "p.txt"
    assert recipe.rewards["custom"].use == f"{tmp_path}/custom.py:f"
    assert recipe.rewards["custom"].options == {"a": "${oc.env:HOME}"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.group_sise=4", "unknown key rollout.group_sise. Did you mean rollout.group_size"),
        ("learning_rate=1", "Did you mean optimizer.learning_rate"),
        ("rewards.semantic.wieght=1", "Did you mean rewards.semantic.weight"),
        ("steps=many", "the command line: steps: .*integer"),
        ("rollout.group_size=1", "greater than or equal to 2"),
        ("rollout.workers=5-2", "lower bound first"),
        ("learner.workers=1-2", "one number"),
        ("advantage.normalise_each=true", "needs rewards.semantic.gradients=false"),
        ("rewards.temporal.gradients=true", "no gradients. Set rewards.temporal.gradients=false"),
        ("rewards.semantic.use=pe_av", "pe_av has no gradients"),
        ("rewards.semantic.use=http://localhost/score", "score has no gradients"),
        ("steps", "key=value"),
        ("lr=1", "^the command line: unknown key lr. Did you mean optimizer.learning_rate"),
        ("optimizer.lr=1", "Did you mean optimizer.learning_rate"),
        ("cfg_scale=2", "Did you mean sampler.guidance"),
        ("save_steps=2", "Did you mean checkpoints.every"),
        ("guard={count: 0}", "^the command line: guard.count: .*greater than 0"),
        ("rewards.semantic.exact=true", "^the command line: rewards.semantic: `exact` and"),
        ("optimizer.betas.first=0", "^the command line: cannot apply optimizer.betas.first: "),
    ],
)
def test_load_recipe_reports_cause_and_fix_when_override_is_invalid(override, message):
    with pytest.raises(VoxrlError, match=message):
        load_train_recipe("demo", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "extends: demo\nnft:\n  betta: 1\n",
            "line 3: unknown key nft.betta. Did you mean nft.beta",
        ),
        ("extends: demo\nnft: [\n", "line 3: invalid YAML"),
        ("extends: r.yaml\n", "extends itself"),
        ("extends: paper\n", "the recipe .* requires policy"),
        ("extends: dmeo\n", "one of: brief, custom-reward, demo"),
        ("", "key: value"),
    ],
)
def test_load_recipe_reports_location_and_cause_when_file_is_invalid(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(VoxrlError, match=message):
        load_train_recipe(tmp_path / "r.yaml")


def test_mapping_recipe_and_overrides_equal_their_text_form(tmp_path):
    recipe = {"extends": "demo", "prompts": tmp_path, "optimizer.betas": (0, 0.5)}
    overrides = {"optimizer.learning_rate": np.float32(0.5), "rewards.aesthetic": None}
    assert load_recipe(TrainRecipe, "train", recipe, overrides) == load_train_recipe(
        "demo",
        *(f"prompts={tmp_path}", "optimizer.betas=[0,0.5]"),
        *("optimizer.learning_rate=0.5", "rewards.aesthetic=null"),
    )


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ({"extends": "demo", "lr": 1}, (), "^the recipe: unknown key lr"),
        ("demo", {"steps": 0}, "^the overrides: steps: .*greater than 0"),
        ("demo", "steps=1", r"Write \['steps=1'\]"),
        ("demo", {"policy": np.ndarray}, "policy: .*FILE.py:NAME"),
        ("demo", {"rewards.a.options.table": np.zeros(2)}, "options.table: .*functools.partial"),
    ],
)
def test_load_recipe_reports_cause_when_python_value_is_invalid(recipe, overrides, message):
    with pytest.raises(VoxrlError, match=message):
        load_recipe(TrainRecipe, "train", recipe, overrides)


def test_evaluate_recipe_takes_only_the_rewards_of_a_train_recipe(tmp_path):
    (tmp_path / "train.yaml").write_text("extends: paper\npolicy: p\nprompts: p\nseed: 3")
    paper_rewards = load_train_recipe("paper", "policy=p", "prompts=p").rewards
    recipe = load_evaluate_recipe(tmp_path / "train.yaml", ["count=4"])
    assert (recipe.rewards, recipe.count, recipe.seed) == (paper_rewards, 4, 0)
    assert load_evaluate_recipe("demo", ()).rewards == load_train_recipe("demo").rewards
    assert "pe_av" in load_evaluate_recipe("paper", ()).rewards
    (tmp_path / "evaluate.yaml").write_text("extends: default\ncuont: 4")
    with pytest.raises(VoxrlError, match="line 2: unknown key cuont"):
        load_evaluate_recipe(tmp_path / "evaluate.yaml", ())

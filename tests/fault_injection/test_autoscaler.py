"""Ray's real autoscaler, with its fake node provider, which starts nodes as local processes."""

import json

from ray.autoscaler._private.fake_multi_node import node_provider

from clips.captions import parse_prompt
from policy.policy import Policy
from policy.store import StoredPolicy
from tests.fault_injection.network import BRIDGE_ADDRESS, isolate_network
from tests.helpers.cluster import Cluster
from tests.helpers.process import SMOKE_RECIPE, read_metrics

HEAD_NODE_ID = node_provider.FAKE_HEAD_NODE_ID


def build_autoscaling_config(gcs_address):
    provider = {
        "type": "external",
        "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
        "gcs_address": gcs_address,
        **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "launch_multiple"), True),
        "disable_launch_config_check": True,
    }
    worker_resources = {"CPU": 2, "object_store_memory": 10**9}
    phases = (
        *("initialization", "setup", "head_setup", "worker_setup"),
        *("head_start_ray", "worker_start_ray"),
    )
    return {
        "cluster_name": "test",
        "provider": provider,
        "max_workers": 4,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker_resources, "node_config": {}, "max_workers": 4},
        },
        **{f"{phase}_commands": [] for phase in phases},
        **{"auth": {}, "docker": {}, "file_mounts": {}, "cluster_synced_files": []},
    }


def test_autoscaler_scales_from_zero_nodes_to_max_rollout_workers(tmp_path):
    output_directory, config_file = tmp_path / "run", tmp_path / "cluster.json"
    no_delay_marker = tmp_path / "no-delay"
    overrides = (
        *(f"{role}.cpus=1" for role in ("learner", "rollout", "rewards.quiet")),
        f"rewards.quiet.use={SMOKE_RECIPE.parent}/my_rewards.py:paced",
        f"rewards.quiet.options.until={no_delay_marker}",
        *("steps=30", "rollout.workers=1-3"),
    )
    # Download the policy's models, which load on first use, before the network is isolated.
    Policy(StoredPolicy.load("starter")).generate(parse_prompt("Birds.", duration=0.1))
    with isolate_network(), Cluster(BRIDGE_ADDRESS) as cluster:
        config = build_autoscaling_config(f"{BRIDGE_ADDRESS}:{cluster.port}")
        config_file.write_text(json.dumps(config))
        cluster.environment |= {
            "HF_HUB_OFFLINE": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_NODE_ID,
        }
        cluster.start_head(0, f"--autoscaling-config={config_file}")
        command = ("voxrl", "train", SMOKE_RECIPE, *overrides, "--out", output_directory)
        # No --working-dir: the fake nodes share one unpacked copy, which can be deleted under the
        # running actors while further nodes join.
        job = cluster.start_job_command("submit", "--", *command, cwd=tmp_path)
        job.wait_until(
            lambda: any(row["rollout_workers"] == 3 for row in read_metrics(output_directory))
        )
        no_delay_marker.touch()
        job.wait_for_exit()
    assert len(read_metrics(output_directory)) == 30

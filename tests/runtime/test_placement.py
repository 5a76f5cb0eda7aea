"""The plan that gives CPUs, threads and GPUs to the workers of each role."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxrl.runtime.cpu_allocation import allocate_cpus
from voxrl.runtime.placement import plan_placement
from voxrl.runtime.resources import NodeResources, WorkerSettings
from voxrl.utils.errors import VoxrlError

REWARD_COUNT = 4


def make_worker_settings(learner_workers=1, rollout_workers=1, **rollout_resources):
    return {
        "learner": WorkerSettings(workers=learner_workers),
        "rollout": WorkerSettings(workers=rollout_workers, **rollout_resources),
        **{f"reward-{index}": WorkerSettings() for index in range(REWARD_COUNT)},
    }


@given(st.lists(st.integers(1, 64), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 16))
def test_default_allocations_fit_on_nodes(core_counts, learner_count, rollout_count):
    worker_settings = make_worker_settings(learner_count, rollout_count)
    nodes = [NodeResources(core_count, 0) for core_count in core_counts]
    allocations = allocate_cpus(worker_settings, nodes, is_overlapped=False)
    (cpus,) = {allocation.cpus for allocation in allocations.values()}
    worker_capacity = sum(int(core_count / cpus + 1e-9) for core_count in core_counts)
    assert worker_capacity >= learner_count + rollout_count + REWARD_COUNT
    thread_count = allocations["rollout"].thread_count
    assert thread_count == 1 or thread_count * (rollout_count + REWARD_COUNT) <= sum(core_counts)


def test_elastic_role_reserves_cpus_to_scale_up_when_each_worker_keeps_one_core():
    def compute_rollout_cpus(core_count):
        worker_settings = make_worker_settings(rollout_workers="1-11")
        nodes = [NodeResources(core_count, 0)]
        return allocate_cpus(worker_settings, nodes, is_overlapped=False)["rollout"].cpus

    assert [compute_rollout_cpus(core_count) for core_count in (32, 12, 3)] == [2, 1, 0.5]


def test_learner_uses_all_cores_only_when_not_overlapped():
    def count_learner_threads(is_overlapped):
        nodes = [NodeResources(12, 0)]
        allocations = allocate_cpus(make_worker_settings(), nodes, is_overlapped)
        return allocations["learner"].thread_count

    assert count_learner_threads(is_overlapped=False) == 12
    assert count_learner_threads(is_overlapped=True) == 2


def test_other_jobs_reduce_the_reservation_but_not_the_thread_count():
    nodes = [NodeResources(6, 0, reserved_cpus=6)]
    assert allocate_cpus(make_worker_settings(), nodes, is_overlapped=True)["learner"] == (1, 2)


def list_roles_by_gpu(placement, is_required=True):
    return [
        [worker.role for worker in bundle.workers if worker.is_required == is_required]
        for group in placement.groups
        for bundle in group
        if bundle.gpus
    ]


def test_explicit_cpus_are_granted_and_remainder_is_divided_equally():
    worker_settings = make_worker_settings(cpus=3, gpus=0)
    allocations = plan_placement(worker_settings, [NodeResources(8, 1)]).allocations
    rollout, reward = allocations["rollout"], allocations["reward-0"]
    assert (rollout.cpus, rollout.thread_count, rollout.gpus) == (3, 3, 0)
    assert (reward.cpus, reward.gpus) == (1, 1)


@given(st.lists(st.tuples(st.integers(1, 96), st.integers(0, 8)), min_size=1, max_size=4))
def test_default_plan_gives_every_gpu_each_role_and_fits_on_every_gpu_node(node_sizes):
    nodes = [NodeResources(8, 1), *(NodeResources(*size) for size in node_sizes)]
    roles = dict.fromkeys(["learner", "rollout", "reward-asr"], WorkerSettings())
    placement = plan_placement(roles | {"reward-vad": WorkerSettings(gpus=0)}, nodes)
    assert list_roles_by_gpu(placement) == [list(roles)] * sum(node.gpus for node in nodes)
    learner_group, (vad_bundle,) = placement.groups
    (bundle_cpus,) = {bundle.cpus for bundle in learner_group}
    for node in nodes:
        assert not node.gpus or node.gpus * bundle_cpus + vad_bundle.cpus <= node.cpus + 1e-9


@pytest.mark.parametrize(
    ("learner", "rollout", "expected"),
    [
        ({"workers": 1}, {"workers": 2}, ["learner reward", "rollout reward", "rollout reward"]),
        ({"workers": 1, "gpus": 1}, {}, ["learner", "rollout reward", "rollout reward"]),
        ({}, {"workers": 2, "gpus": 1}, ["learner reward", "rollout", "rollout"]),
        ({}, {"workers": 2, "gpus": 0.5}, ["learner reward", "learner reward", "rollout rollout"]),
        ({}, {"gpus": 0.25}, ["learner rollout reward", "learner reward", "learner reward"]),
        ({}, {"gpus": 2}, ["learner reward", "rollout"]),
    ],
)
def test_explicit_settings_on_three_gpus(learner, rollout, expected):
    roles = {"learner": learner, "rollout": rollout, "reward": {}}
    worker_settings = {role: WorkerSettings(**settings) for role, settings in roles.items()}
    placement = plan_placement(worker_settings, [NodeResources(24, 3)])
    assert list(map(" ".join, list_roles_by_gpu(placement))) == expected


def test_elastic_workers_use_the_gpus_of_the_run_and_then_request_more():
    roles = {"learner": WorkerSettings(), "rollout": WorkerSettings(workers="1-4")}
    placement = plan_placement(roles, [NodeResources(8, 2)])
    assert list_roles_by_gpu(placement) == [["learner", "rollout"], ["learner"], [], []]
    assert list_roles_by_gpu(placement, is_required=False) == [[], *[["rollout"]] * 3]
    assert placement.describe_roles()[1] == "rollout: 1 to 4 workers on 4 GPUs, 2 CPUs each"


def test_gpus_setting_limits_the_run():
    roles, nodes = make_worker_settings(learner_workers=2), [NodeResources(96, 8)]
    assert len(list_roles_by_gpu(plan_placement(roles, nodes, gpus=3))) == 3
    elastic_roles = make_worker_settings(rollout_workers="2-16")
    assert plan_placement(elastic_roles, nodes, gpus=3).get_worker_range("rollout") == (2, 3)
    assert not list_roles_by_gpu(plan_placement(roles, nodes, gpus=0))
    with pytest.raises(VoxrlError, match="gpus is 1, and the workers need 2"):
        plan_placement(roles, nodes, gpus=1)

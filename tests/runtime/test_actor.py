"""The calls of an `ActorHandle`, on one real Ray actor that all tests share."""

import asyncio

import pytest
import ray

from voxrl.runtime.actor import WorkerSpec
from voxrl.runtime.cluster import connect_to_ray
from voxrl.runtime.object_ref import pass_by_reference
from voxrl.runtime.resources import WorkerSettings
from voxrl.runtime.scheduler import create_resource_pools
from voxrl.utils.errors import VoxrlError


def define_worker_class():
    """Return a local class, which Ray serializes by value, since actors cannot import a test."""

    class Worker:
        def __init__(self, offset):
            self.offset = offset

        def add_offset(self, value):
            return value + self.offset

        def make_pair(self, value):
            return f"label-{value}", self.add_offset(value)

        def make_pairs(self, values):
            return [self.make_pair(value) for value in values]

        def raise_error(self, message):
            raise VoxrlError(message)

    return Worker


Worker = define_worker_class()


def run_with_timeout(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 90))


@pytest.fixture(scope="module")
def actor():
    with connect_to_ray():
        pools = run_with_timeout(create_resource_pools({"worker": WorkerSettings(cpus=0.5)}, 20))
        (slot,) = pools["worker"].slots
        yield run_with_timeout(slot.start_actor(WorkerSpec(Worker, offset=10)))


def test_call_for_ref_returns_reference_that_another_call_resolves(actor):
    result_ref = run_with_timeout(actor.call_for_ref(Worker.add_offset, value=1))
    assert ray.get(result_ref) == 11
    assert run_with_timeout(actor.call(Worker.add_offset, pass_by_reference(result_ref))) == 21


def test_call_for_ref_returns_one_reference_when_result_is_a_pair(actor):
    assert ray.get(run_with_timeout(actor.call_for_ref(Worker.make_pair, 1))) == ("label-1", 11)


def test_call_split_returns_first_value_and_reference_to_second(actor):
    label, value_ref = run_with_timeout(actor.call_split(Worker.make_pair, value=1))
    assert (label, ray.get(value_ref)) == ("label-1", 11)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1], [("label-1", 11)]),
        ([3, 1, 2], [("label-3", 13), ("label-1", 11), ("label-2", 12)]),
    ],
)
def test_call_for_ref_pairs_returns_reference_to_each_member_in_order(actor, values, expected):
    ref_pairs = run_with_timeout(
        actor.call_for_ref_pairs(len(values), Worker.make_pairs, values=values)
    )
    assert [(ray.get(first), ray.get(second)) for first, second in ref_pairs] == expected


@pytest.mark.parametrize(
    ("call_name", "leading_arguments"),
    [("call", ()), ("call_for_ref", ()), ("call_split", ()), ("call_for_ref_pairs", (2,))],
)
def test_call_propagates_exception_and_actor_stays_usable(actor, call_name, leading_arguments):
    call = getattr(actor, call_name)
    with pytest.raises(VoxrlError, match="invalid input"):
        run_with_timeout(call(*leading_arguments, Worker.raise_error, "invalid input"))
    assert run_with_timeout(actor.call(Worker.add_offset, 1)) == 11

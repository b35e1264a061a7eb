import concurrent.futures
import json
import os
import signal
import time

import fastapi
import httpx
import pytest
import ray
import torch
import torch.distributed as dist
from ray import serve

import raypar
from tests.helpers import beyond_the_sample, eventually, is_running
from tests.serve.tools import metric, reservations, worlds


class Adder:
    def __init__(self, offset, helper=None):
        if offset < 0 and dist.get_rank() == dist.get_world_size() - 1:
            raise FileNotFoundError("no such weights")
        self.offset, self.helper, self.batches, self.events = offset, helper, [], []

    @raypar.one_result
    def __call__(self, body=0):
        total = torch.tensor([body + self.offset])
        if body == 13 and dist.get_rank() == 1:
            raise ValueError("unlucky")
        if body == 404:
            raise fastapi.HTTPException(status_code=404, detail={"missing": 1}, headers={"x-why": "gone"})
        dist.all_reduce(total)
        return {"total": total}

    @raypar.serve.batch(max_batch_size=6, batch_wait_timeout_s=0.5)
    def scale(self, x, factor=2):
        self.batches.append(x)
        if 13 in x:
            raise ValueError("unlucky")
        return [a * b for a, b in zip(x, factor, strict=True)]

    @raypar.one_result
    def count(self, end):
        try:
            for number in range(end):
                dist.barrier()
                time.sleep(0.01)
                yield number
        finally:
            self.events.append("stream closed")

    def sleep(self, seconds):
        try:
            time.sleep(seconds)
        finally:
            self.events.append("awake")

    def take(self, name):
        taken = list(getattr(self, name))
        getattr(self, name).clear()
        return taken

    def pid(self):
        return os.getpid()

    def ask_helper(self):
        return self.helper.remote(dist.get_rank()).result()

    def reconfigure(self, config):
        self.offset += config["more"]


Deployed = raypar.serve.deployment("dp=2", health_check_timeout_s=6, graceful_shutdown_wait_loop_s=0.1)(Adder)


@pytest.fixture(scope="module")
def adder(address):
    helper = serve.deployment(lambda x: x + 100, name="helper", ray_actor_options={"num_cpus": 0}).bind()
    chosen = Deployed.options(max_ongoing_requests=8, max_queued_requests=8, user_config={"more": 1})
    yield raypar.serve.run(chosen.bind(0, helper), name="adder", route_prefix="/adder")
    serve.delete("adder")


def test_methods_behave_as_on_a_world(adder, address):
    assert adder.remote(2).result()["total"].tolist() == [6]
    assert adder.pid.remote().result() == [rank.pid for rank in worlds("adder")[0].ranks]
    assert list(adder.options(stream=True).count.remote(3)) == [0, 1, 2]
    assert adder.ask_helper.remote().result() == [100, 101]
    assert httpx.post(f"{address}/adder", json=4).json() == {"total": [10]}
    assert httpx.get(f"{address}/adder").json() == {"total": [2]}
    assert httpx.post(f"{address}/adder", content="{", headers={"content-type": "application/json"}).status_code == 400
    assert len(reservations("adder")) == 1 and not any(
        "serve" in each["name"] for each in ray.util.placement_group_table().values()
    )


def test_a_request_that_raises_fails_alone(adder, address):
    pids, responses = adder.pid.remote().result(), [adder.remote(x) for x in (1, 13, 2)]
    with pytest.raises(raypar.RankError, match=r"Rank 1 .* raised ValueError: unlucky") as caught:
        responses[1].result()
    assert repr(caught.value.__cause__) == "ValueError('unlucky')"
    chosen = httpx.post(f"{address}/adder", json=404)
    assert (chosen.status_code, chosen.json()["detail"], chosen.headers["x-why"]) == (404, {"missing": 1}, "gone")
    assert [int(each.result()["total"]) for each in responses[::2]] == [4, 6]
    answer = httpx.post(f"{address}/adder", json=13)
    assert answer.status_code == 500 and "log has the cause" in answer.text and "unlucky" not in answer.text
    assert adder.pid.remote().result() == pids


def test_batches_are_spread_over_dp_and_a_failed_one_is_tried_request_by_request(adder):
    responses = [adder.scale.remote(x) if x % 2 else adder.scale.remote(x=x, factor=3) for x in range(6)]
    assert [each.result() for each in responses] == [0, 2, 6, 6, 12, 10]
    assert [list(map(len, each)) for each in adder.take.remote("batches").result()] == [[3], [3]]
    good, bad, unbound = [adder.scale.remote(x) for x in (1, 2, 3)], adder.scale.remote(13), adder.scale.remote(y=1)
    assert [each.result() for each in good] == [2, 4, 6]
    with pytest.raises(raypar.RankError, match="unlucky"):
        bad.result()
    with pytest.raises(raypar.UsageError, match="scale cannot take these arguments"):
        unbound.result()


def test_a_client_that_goes_stops_its_work_on_every_rank(adder):
    adder.take.remote("events").result()
    stream = adder.options(stream=True).count.remote(10**6)
    assert next(stream) == 0
    stream.cancel()
    assert eventually(lambda: list(filter(None, adder.take.remote("events").result()))) == [["stream closed"]] * 2
    sleeping = adder.sleep.remote(600)
    eventually(lambda: all("time.sleep(seconds)" in each for each in worlds("adder")[0].stacks()))
    sleeping.cancel()
    assert adder.take.remote("events").result(timeout_s=60) == [["awake"]] * 2


def test_a_long_request_is_healthy_and_a_full_queue_answers_503(adder, address):
    pids, long = adder.pid.remote().result(), adder.sleep.remote(600)
    eventually(lambda: "time.sleep(seconds)" in worlds("adder")[0].stacks()[0])
    began, sent = time.monotonic(), []
    with concurrent.futures.ThreadPoolExecutor(90) as pool, httpx.Client(timeout=60) as client:
        try:
            # Serve counts a request as queued only a moment after it has let it in, so a burst can pass its limit.
            while len(sent) < 90 and not any(each.done() for each in sent):
                sent.append(pool.submit(client.post, f"{address}/adder", json=1))
                concurrent.futures.wait(sent, 0.2, concurrent.futures.FIRST_COMPLETED)
            time.sleep(max(0, began + 7 - time.monotonic()))  # Longer than the health check's timeout.
        finally:
            long.cancel()
        statuses = [each.result().status_code for each in sent]
    assert set(statuses) == {200, 503} and statuses.count(200) >= 8
    assert adder.take.remote("events").result() == [["awake"]] * 2 and adder.pid.remote().result() == pids


def test_figures_reach_rays_metrics(adder):
    with pytest.raises(raypar.RankError):
        adder.remote(13).result()
    eventually(lambda: metric("raypar_request_latency_seconds_count", method="__call__", outcome="failed"), 60)
    eventually(lambda: metric("raypar_recoveries_total", application="adder"), 60)
    eventually(lambda: metric("raypar_queue_depth", application="adder") == 0, 60)


def _pids_once_it_serves(handle):
    def pids():
        try:
            return handle.pid.remote().result(timeout_s=90)
        except (raypar.RankDied, ray.exceptions.RayError):
            return None

    return eventually(pids, 120)


@pytest.mark.parametrize("fault", [signal.SIGKILL, beyond_the_sample(signal.SIGSTOP)], ids=["dead", "frozen"])
def test_a_lost_rank_fails_requests_in_flight_and_its_replica_is_replaced(adder, fault):
    old = adder.pid.remote().result()
    in_flight = [adder.sleep.remote(600)]
    eventually(lambda: "time.sleep(seconds)" in worlds("adder")[0].stacks()[0])
    in_flight += [adder.remote(1), adder.scale.remote(1)]
    os.kill(old[1], fault)
    for response in in_flight:
        with pytest.raises(raypar.RankDied, match=r"(?s)Rank 1 .*Serve is replacing this replica"):
            response.result(timeout_s=60)
    assert not set(_pids_once_it_serves(adder)) & set(old)
    assert int(adder.remote(2).result()["total"]) == 6
    eventually(lambda: not any(map(is_running, old)) and len(reservations("adder")) == 1)


@pytest.mark.parametrize("fault", [signal.SIGKILL, beyond_the_sample(signal.SIGSTOP)], ids=["dead", "frozen"])
def test_a_stateful_deployment_heals_in_place_and_its_requests_wait(address, fault):
    lasting = raypar.stateful("offset")(type("Lasting", (Adder,), {}))
    deployed = raypar.serve.deployment("dp=2", spares=1, health_check_timeout_s=6, graceful_shutdown_wait_loop_s=0.1)(
        lasting
    )
    handle = serve.run(deployed.options(user_config={"more": 1}).bind(1), name="lasting", route_prefix=None)
    try:
        old = handle.pid.remote().result()
        counted = handle.options(stream=True).count.remote(50)
        first = next(counted)
        in_flight = [handle.remote(number) for number in range(10)]
        os.kill(old[1], fault)
        assert [first, *counted] == list(range(50))
        assert [int(each.result(timeout_s=90)["total"]) for each in in_flight] == [2 * (2 + n) for n in range(10)]
        new = handle.pid.remote().result()
        assert new[0] == old[0] and new[1] != old[1]
    finally:
        serve.delete("lasting")
    eventually(lambda: not worlds("lasting") and not reservations("lasting"))


def test_scaling_from_and_to_zero_updates_and_a_killed_replica_add_and_free_whole_worlds(address):
    scaling = {"min_replicas": 0, "downscale_delay_s": 3, "metrics_interval_s": 0.2, "look_back_period_s": 0.5}
    chosen = raypar.serve.deployment("tp=1", graceful_shutdown_wait_loop_s=0.1, resources={"token": 3})(Adder)
    handle = serve.run(chosen.options(autoscaling_config=scaling).bind(1), name="elastic", route_prefix=None)
    try:
        assert not reservations("elastic")
        (first,) = handle.pid.remote().result(timeout_s=90)
        assert ray.available_resources()["token"] == 1
        eventually(lambda: not is_running(first) and not reservations("elastic") and not worlds("elastic"), 90)
        handle = serve.run(chosen.bind(2), name="elastic", route_prefix=None)
        (second,) = handle.pid.remote().result()
        handle = serve.run(chosen.bind(3), name="elastic", route_prefix=None)  # The cluster fits only one.
        (third,) = _pids_once_it_serves(handle)
        assert int(handle.remote(0).result()["total"]) == 3 and not is_running(second)
        (replica,) = (each for each in ray.util.list_named_actors(True) if "::elastic#" in each["name"])
        ray.kill(ray.get_actor(**replica))
        eventually(lambda: not is_running(third))
    finally:
        serve.delete("elastic")
    eventually(
        lambda: not reservations("elastic") and not worlds("elastic") and ray.available_resources().get("token") == 4
    )


@pytest.mark.long
def test_a_constructors_error_shows_in_the_status(address):
    with pytest.raises(RuntimeError):
        serve.run(Deployed.options(max_constructor_retry_count=1).bind(-1), name="broken", route_prefix=None)
    message = serve.status().applications["broken"].deployments["Adder"].message
    serve.delete("broken")
    assert "Rank 1 (dp=1" in message and "FileNotFoundError: no such weights" in message
    eventually(lambda: not worlds("broken") and not reservations("broken"))


def test_mistakes_are_found_before_any_replica_starts(address):
    deployment = raypar.serve.deployment
    for mistake, kind, words in (
        (lambda: deployment(Adder), raypar.UsageError, "needs a layout"),
        (lambda: deployment("tp=2", device="gpu"), raypar.UsageError, "Did you mean 'cuda'"),
        (lambda: deployment("tp=2")(json.dumps), raypar.UsageError, "takes a plain class"),
        (lambda: deployment("tp=32", device="cuda")(Adder).bind(0), raypar.PlacementError, "32 GPU"),
        (lambda: Deployed.options(placement_group_bundles=[]), raypar.UsageError, "makes the bundles"),
        (lambda: raypar.serve.batch(Adder.count), raypar.UsageError, "cannot be batched"),
        (lambda: raypar.serve.run(Deployed.bind(0), port=1), raypar.UsageError, "running on this cluster already"),
    ):
        with pytest.raises(kind, match=words):
            mistake()
    bound = Deployed.options(ray_actor_options={"num_cpus": 1}).bind(0)._bound_deployment._replica_config
    assert (
        bound.placement_group_bundles == [{"CPU": 1.001}, {"CPU": 0.001}]
        and bound.placement_group_strategy == "STRICT_PACK"
    )

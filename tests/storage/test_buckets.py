"""Checkpoints and exports in a real S3 server."""

import itertools
import logging
import os
import signal
import time

import pytest
import torch

import raypar
from raypar import nn
from raypar.nn.weights import manifest
from raypar.storage.paths import path_of
from tests.nn.oracle import assert_same, own_rows, pair, text
from tests.nn.weights.test_stored_safely import constant, values_in
from tests.storage.s3 import SECRET

pytestmark = pytest.mark.launches


@pytest.fixture(scope="module")
def ranks(shared, bucket):
    """Ray is running before the credentials are set, so only `launch` can have brought them to these."""
    shared.ray()
    with raypar.launch("tp=2", on_death="replace") as world:
        yield world


@pytest.fixture(autouse=True)
def url(bucket, request):
    yield f"s3://runs/{request.node.name.replace('[', '-').strip(']')}"
    bucket.fault = lambda method, path: None


def save(url, value, **options):
    if saving := nn.save(url, constant(value), extra=value, **options):
        saving.result()


def saves_at(bucket, url):
    return {path.split("/")[2] for path in bucket.store.find(url) if "/save-" in path}


def test_training_goes_on_under_another_layout_through_a_server_that_fails_now_and_then(ranks, bucket, url):
    def run(saves):
        whole, model = pair("llama")
        pipeline, optimizer = nn.pipeline(model), nn.optimizer(torch.optim.AdamW, model, lr=0.01)
        assert nn.load(url, model, optimizer, missing_ok=True) == (None if saves else {"step": 1})
        pipeline.step(own_rows(text()))
        optimizer.step()
        theirs = torch.optim.AdamW(whole.parameters(), lr=0.01)
        for _ in range(1 if saves else 2):
            whole(**text()).loss.backward()
            theirs.step()
            theirs.zero_grad()
        if saves:
            return nn.save(url, model, optimizer, extra={"step": 1})
        nn.export(f"{url}/model", model, max_file_bytes=60_000)
        loose = lambda *tensors, msg: torch.testing.assert_close(*tensors, rtol=0, atol=2e-3, msg=msg)  # noqa: E731
        assert_same(nn.from_pretrained(f"{url}/model"), whole, compare=loose)

    faults = itertools.cycle([None] * 9 + [503] + [None] * 9 + ["drop"] + [None] * 9 + [500])
    bucket.fault = lambda method, path: next(faults)
    ranks.run(run, True)
    ranks.with_layout("pp=2").run(run, False)
    assert not os.path.exists("s3:") and not [path for path in bucket.store.find(url) if ".export-" in path]


@pytest.mark.parametrize("wait", [True, False])
def test_the_last_few_are_kept(ranks, bucket, url, wait):
    for value in range(1, 5):
        ranks.run(save, url, value, wait=wait, keep=2 if value == 1 else None)
    assert [each.extra for each in nn.checkpoints(url)] == [3, 4] and len(saves_at(bucket, url)) == 2
    assert (
        ranks.run(lambda: (nn.load(url, model := constant(0), which=-2), model[0].weight[0, 0].item())) == [(3, 3)] * 2
    )


def test_a_kill_in_a_save_leaves_the_last_one_and_its_remains_go_a_day_later(ranks, bucket, url):
    def kill(method, path):
        if method == "PUT" and path.endswith(".metadata"):
            os.kill(pid, signal.SIGKILL)
            return 503

    ranks.run(save, url, 1)
    pid, bucket.fault = ranks.ranks[0].pid, kill
    with pytest.raises(raypar.RankDied):
        ranks.run(save, url, 2)
    bucket.fault = lambda method, path: None
    assert ranks.run(values_in, url) == [{1}] * 2
    [failed] = saves_at(bucket, url) - {nn.checkpoints(url)[0].name}
    ranks.run(save, url, 3)
    assert failed in saves_at(bucket, url)  # For all that raypar knows, another job is writing it.
    bucket.store.pipe(f"{url}/{failed}/lock", b"%d" % (time.time() - manifest.ABANDONED_SECONDS))
    ranks.run(save, url, 4)
    assert len(saves_at(bucket, url)) == 1 and ranks.run(values_in, url) == [{4}] * 2


def test_a_server_that_refuses_is_no_missing_checkpoint_and_no_secret_is_shown(ranks, bucket, url, capfd, caplog):
    caplog.set_level(logging.DEBUG, "raypar")
    ranks.run(save, url, 1)
    bucket.fault = lambda method, path: 403
    with pytest.raises(raypar.RankError, match=r"Cannot read s3://runs/.*credentials") as refused:
        ranks.run(lambda: nn.load(url, constant(0), missing_ok=True))
    bucket.fault = lambda method, path: 403 if method == "PUT" and path.endswith(manifest.NAME) else None
    with pytest.raises(raypar.RankError, match="Cannot write"):
        ranks.run(save, url, 2)
    assert ranks.run(values_in, url) == [{1}] * 2
    assert SECRET not in f"{refused.value} {capfd.readouterr()} {caplog.text} {ranks._session.options}"
    assert SECRET not in str(path_of(f"sftp://me:{SECRET}@host/run?token={SECRET}") / "file")


def test_a_mistyped_bucket_is_not_made(ranks, bucket):
    bucket.fault = lambda method, path: 404  # As Amazon's does. SeaweedFS would make the bucket at the first write.
    with pytest.raises(raypar.RankError, match=r"Cannot write s3://runz/a"):
        ranks.run(save, "s3://runz/a", 1)
    assert ("PUT", "/runz") not in bucket.requests


def test_a_listing_of_several_pages_is_read_to_its_end(ranks, bucket, url):
    bucket.store.pipe({f"{url}/a-{number}": b"mine" for number in range(1010)})
    bucket.requests.clear()
    for value in (1, 2):
        ranks.run(save, url, value)
    assert any("continuation-token" in path for _, path in bucket.requests)
    assert len(saves_at(bucket, url)) == 1 and len(bucket.store.glob(f"{url}/a-*")) == 1010


def test_an_export_that_fails_at_any_write_is_the_old_or_the_new(ranks, bucket, url, long):
    def export(value):
        nn.export(url, constant(value), max_file_bytes=32)

    for limit in range(0, 99, 1 if long else 3):
        ranks.run(export, 1)
        writes = itertools.count()
        bucket.fault = lambda method, path, writes=writes, limit=limit: (
            403 if method in ("PUT", "DELETE") and next(writes) >= limit else None
        )
        try:
            ranks.run(export, 2)
            break
        except raypar.RankError:
            bucket.fault = lambda method, path: None
            assert ranks.run(values_in, url) in ([{1}] * 2, [{2}] * 2)
    assert limit and ranks.run(values_in, url) == [{2}] * 2


def test_a_large_file_goes_in_parts(ranks, bucket, url):
    def run():
        torch.manual_seed(0)
        nn.save(url, model := torch.nn.Linear(4096, 4000))
        nn.load(url, other := torch.nn.Linear(4096, 4000))
        return torch.equal(model.weight, other.weight)

    assert all(ranks.run(run)) and any("partNumber=2" in path for _, path in bucket.requests)

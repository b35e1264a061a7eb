"""`map_rows` over a handle and over an `LLM`."""

import gc
import json
import os
import signal
import time
import weakref

import numpy as np
import pyarrow.parquet
import pytest
import ray
import torch

import raypar
from tests.helpers import ROOT, eventually, python, this_ray
from tests.llm.test_llm import folder, whole  # noqa: F401


@raypar.stateful()
class Doubler:
    def __init__(self, marker):
        self.marker = marker

    @raypar.readonly
    @raypar.split
    def double(self, values):
        if 7 in values:
            raise ValueError("seven is unlucky")
        if 150 in values and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor([[2 * each, raypar.current().coords.dp] for each in values]).view(-1, 2)


@pytest.mark.launches
def test_a_bad_row_and_a_killed_rank_cost_no_other_row(local_ray, tmp_path):
    dataset = ray.data.from_items([{"id": at, "tags": [str(at)], "grid": np.full((2, 2), at)} for at in range(300)])
    with raypar.launch("dp=2", on_death="replace") as world:
        doubler = world.spawn(Doubler, tmp_path / "killed")
        rows = raypar.data.map_rows(dataset, doubler.double, "id", "twice", batch_size=32).take_all()
    rows.sort(key=lambda row: row["id"])
    assert (tmp_path / "killed").exists()
    assert [(row["id"], *row["tags"], row["grid"][1, 1]) for row in rows] == [(at, str(at), at) for at in range(300)]
    bad = rows.pop(7)
    assert bad["twice"] is None and bad["error"] == "ValueError: seven is unlucky"
    assert all(row["twice"][0] == 2 * row["id"] and row["error"] is None for row in rows)
    assert 120 < sum(row["twice"][1] for row in rows) < 180


def test_the_batches_of_one_block_run_together_and_come_out_as_they_end(local_ray):
    def slow(values):
        began = time.time()
        time.sleep(0.3)
        return [[began, time.time()]] * len(values)

    mapped = raypar.data.map_rows(ray.data.range(300, override_num_blocks=1), slow, "id", batch_size=10)
    arrivals = [(time.time(), *batch["output"][0]) for batch in mapped.iter_batches(batch_size=10, prefetch_batches=0)]
    assert max(sum(began <= moment < ended for _, began, ended in arrivals) for _, moment, _ in arrivals) == 3
    assert arrivals[0][0] < max(began for _, began, _ in arrivals)


def test_an_llm_answers_rows_while_its_owner_uses_it_too(world, folder):  # noqa: F811
    llm, prompts = raypar.LLM(world, folder), ["abc" * (1 + at % 9) for at in range(60)]
    options = {"temperature": 0, "max_new_tokens": 5}
    expected = [each.text for each in llm.generate(prompts, **options)]
    dataset = ray.data.from_items([{"at": at, "prompt": each} for at, each in enumerate([*prompts, None])])
    rows = {}
    for row in raypar.data.map_rows(dataset, llm.generate_async, "prompt", batch_size=8, **options).iter_rows():
        rows[row["at"]] = row
        assert llm.generate(prompts[row["at"] % 60], **options)[0].text == expected[row["at"] % 60]
    assert [rows[at]["output"] for at in range(61)] == [*expected, None] and "A prompt is a text" in rows[60]["error"]
    with pytest.raises(raypar.UsageError, match="temprature"):
        raypar.data.map_rows(dataset, llm.generate_async, "prompt", temprature=0)


def test_an_object_lasts_as_long_as_its_dataset_and_no_longer(world):
    class Adder:
        def __init__(self):
            raypar.current().watched = weakref.ref(self)

        @raypar.split
        def add(self, rows):
            return [row + 1 for row in rows]

    dataset = raypar.data.map_rows(ray.data.range(5), world.spawn(Adder).add, "id")
    gc.collect()
    assert sorted(row["output"] for row in dataset.iter_rows()) == [1, 2, 3, 4, 5]
    del dataset
    eventually(lambda: gc.collect() >= 0 and not any(world.run(lambda: bool(raypar.current().watched()))))


@pytest.mark.launches
def test_the_job_goes_on_where_it_stopped(local_ray, tmp_path, folder):  # noqa: F811
    texts = ["abc" * (1 + at % 5) if at != 30 else None for at in range(50)]
    (source := tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps({"at": at, "text": each}) for at, each in enumerate(texts))
    )
    job = [ROOT / "deploy/jobs/infer.py", source, out := tmp_path / "out", "--model", folder, "--rows-per-file", "16"]
    job += ["--layout", "dp=1", "--max-new-tokens", "3"]
    assert (ran := python(*job, env=this_ray())).returncode == 0, ran.stderr
    table, (first, *later) = pyarrow.parquet.read_table(out), sorted(out.glob("*.parquet"))
    assert table["at"].to_pylist() == list(range(50)) and table["error"].null_count == 49 and len(later) == 3
    written = first.stat().st_mtime
    for each in later:
        each.unlink()
    assert (ran := python(*job, env=this_ray())).returncode == 0, ran.stderr
    assert pyarrow.parquet.read_table(out) == table and first.stat().st_mtime == written
    assert "other files or options" in python(*job, "--column", "at", env=this_ray()).stderr

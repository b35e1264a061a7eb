"""A Ray dataset through a split method. Ray Data leaves threads behind, so this has a process of its own."""

import itertools

import ray.data

import raypar


@raypar.split(join="list")
def ids(shard):
    return [batch["id"].tolist() for batch in raypar.data.batches(shard.iter_batches(batch_size=4))]


world = raypar.attach("shared")
dataset = ray.data.range(37, override_num_blocks=5)
first, second = world.run(ids, dataset)
assert len(first) == len(second) and sorted(itertools.chain(*first, *second)) == list(range(37))
assert world.run(ids, dataset) == [first, second]

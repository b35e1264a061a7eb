"""The torch.distributed surface. Each check runs on every member of a group, and asserts the exact answer."""

import importlib.util
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.distributed_c10d import _coalescing_manager

import raypar

CHECKS = {}


class On:
    """One rank's view of a group, and the data that each member holds."""

    def __init__(self, group):
        self.group, self.device = group, raypar.current().device
        self.is_nccl = dist.get_backend(group) == "nccl"
        self.members = dist.get_process_group_ranks(group)
        self.me, self.size = dist.get_rank(group), len(self.members)
        self.next, self.previous = self.members[(self.me + 1) % self.size], self.members[self.me - 1]

    def of(self, index, count=6):
        return torch.arange(count, device=self.device) * 1.0 + 10 * index + 1

    def all(self, count=6):
        return torch.stack([self.of(index, count) for index in range(self.size)])

    def zeros(self, *shape):
        return torch.zeros(*shape, device=self.device)


def check(fn):
    CHECKS[fn.__name__] = fn
    return fn


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def both_ways(call):
    """Yields twice; the body makes its call blocking and then asynchronous."""
    yield call
    yield lambda *args, **kwargs: call(*args, **kwargs, async_op=True).wait()


@check
def all_reduce(on):
    ops = dist.ReduceOp
    data = on.all(3) % 3 + 1
    for run in both_ways(dist.all_reduce):
        for dtype in (
            torch.float32,
            torch.float64,
            torch.float16,
            torch.bfloat16,
            torch.int64,
            torch.int32,
            torch.uint8,
        ):
            for op, oracle in (
                (ops.SUM, torch.sum),
                (ops.MAX, torch.amax),
                (ops.MIN, torch.amin),
                (ops.PRODUCT, torch.prod),
            ):
                value = data[on.me].to(dtype, copy=True)
                run(value, op, on.group)
                same(value, oracle(data, 0).to(dtype))
        for count in (0, 1, 300_001):
            value = on.of(on.me, count)
            run(value, group=on.group)
            same(value, on.all(count).sum(0))


@check
def all_reduce_of_other_layouts(on):
    turned, pair = on.of(on.me).view(2, 3).t(), torch.complex(on.of(on.me), on.of(0))
    dist.all_reduce(pair, group=on.group)
    same(pair, torch.complex(on.all().sum(0), on.of(0) * on.size))
    if not on.is_nccl:
        dist.all_reduce(turned, group=on.group)
        same(turned, on.all().sum(0).view(2, 3).t())
        sparse = on.of(on.me).to_sparse()
        dist.all_reduce(sparse, group=on.group)
        same(sparse.to_dense(), on.all().sum(0))
    with torch.inference_mode():
        value = on.of(on.me)
        dist.all_reduce(value, group=on.group, async_op=True).wait()
        same(value, on.all().sum(0))
    weight = torch.nn.Parameter(on.of(on.me))
    with torch.no_grad():
        dist.all_reduce(weight, group=on.group, async_op=True).wait()
    same(weight.data, on.all().sum(0))


@check
def rooted(on):
    root, last = on.members[-1], on.me == on.size - 1
    for broadcast, reduce, gather, scatter in zip(
        *map(both_ways, (dist.broadcast, dist.reduce, dist.gather, dist.scatter)), strict=True
    ):
        value = on.of(on.me)
        broadcast(value, root, on.group)
        same(value, on.of(on.size - 1))
        value, gathered = on.of(on.me), on.zeros(on.size, 6)
        gather(value, list(gathered) if last else None, root, on.group)
        reduce(value, root, group=on.group)
        if last:
            same((gathered, value), (on.all(), on.all().sum(0)))
        scatter(value, list(on.all()) if last else None, root, on.group)
        same(value, on.of(on.me))
    if hasattr(dist, "gather_single") and type(on.group) is not dist.ProcessGroup:  # From torch 2.14.
        dist.gather_single(on.of(on.me), flat := on.zeros(on.size * 6), root, on.group)
        same(flat, on.all().flatten() * last)


@check
def all_gather(on):
    for as_list, as_tensor in zip(both_ways(dist.all_gather), both_ways(dist.all_gather_into_tensor), strict=True):
        listed, flat = on.zeros(on.size, 6), on.zeros(on.size * 6)
        as_list(list(listed), on.of(on.me), on.group)
        as_tensor(flat, on.of(on.me), on.group)
        same((listed, flat), (on.all(), on.all().flatten()))


@check
def reduce_scatter(on):
    expected = on.all(2 * on.size).sum(0).chunk(on.size)[on.me]
    for as_list, as_tensor in zip(both_ways(dist.reduce_scatter), both_ways(dist.reduce_scatter_tensor), strict=True):
        first, second, value = on.zeros(2), on.zeros(2), on.of(on.me, 2 * on.size)
        as_list(first, list(value.chunk(on.size)), group=on.group)
        as_tensor(second, value, group=on.group)
        same((first, second, value), (expected, expected, on.of(on.me, 2 * on.size)))


@check
def all_to_all(on):
    for as_list, as_tensor in zip(both_ways(dist.all_to_all), both_ways(dist.all_to_all_single), strict=True):
        listed, even = on.zeros(on.size, 1), on.zeros(on.size)
        if type(on.group) is not dist.ProcessGroup or torch.__version__ >= "2.13":  # Older Gloo takes no lists.
            as_list(list(listed), list(on.of(on.me, on.size).view(-1, 1)), on.group)
            same(listed[:, 0], on.all(on.size)[:, on.me])
        as_tensor(even, on.of(on.me, on.size), group=on.group)
        same(even, on.all(on.size)[:, on.me])
        # Member j gets j rows from everyone.
        sent, uneven = on.zeros(sum(range(on.size)), 2) + on.me, on.zeros(on.size * on.me, 2)
        as_tensor(uneven, sent, [on.me] * on.size, list(range(on.size)), on.group)
        same(uneven[:, 1], (on.of(0, on.size) - 1).repeat_interleave(on.me))


def _views(on):
    """Functions that copy a [rows, 2] tensor into one kind of view of a larger one, and return both."""

    def within(pick):
        def place(values):
            whole = on.zeros(2 * len(values) + 2, 2 * len(values) + 4) - 1
            return pick(whole, len(values)).copy_(values), whole

        return place

    yield within(lambda whole, rows: whole[:rows, 1:3])
    yield within(lambda whole, rows: whole[1 : 2 * rows + 1 : 2, :4:2])
    yield within(lambda whole, rows: whole.view(-1)[1 : 2 * rows + 1].view(2, rows).t())
    yield within(lambda whole, rows: torch._neg_view(whole.view(-1)[3 : 2 * rows + 3].view(rows, 2)))


@check
def every_collective_on_every_kind_of_view(on):
    if type(on.group) is dist.ProcessGroup:  # Torch's own groups get these wrong, or refuse them.
        return
    size, root, group = on.size, on.members[0], {"group": on.group}
    data = on.all(4 * size).view(size, 2 * size, 2)
    own, total, mine = data[on.me], data.sum(0), slice(2 * on.me, 2 * on.me + 2)
    for turn, view in enumerate(_views(on)):
        placed, options = [], {**group, "async_op": bool(turn % 2)}

        def held(values):
            # One member's is contiguous, so that a transport cannot be right just because all are laid out alike.
            placed.append(view(values) if on.me != 1 else (values.clone(),) * 2)  # noqa: B023
            return placed[-1][0]  # noqa: B023

        def run(call, *args):
            work = call(*args, **options)  # noqa: B023
            assert work is None or work.wait()

        def empty(count=None):
            return held(on.zeros(2 * size, 2)) if count is None else [held(on.zeros(2, 2)) for _ in range(count)]

        run(dist.all_reduce, out := held(own))
        same(out, total)
        run(dist.broadcast, out := held(own), root)
        same(out, data[0])
        run(dist.reduce, out := held(own), root)
        same(out, total) if on.me == 0 else None
        run(dist.all_gather, outs := empty(size), held(own[:2]))
        run(dist.all_gather_into_tensor, out := empty(), held(own[:2]))
        same((torch.stack(outs), out), (data[:, :2], data[:, :2].flatten(0, 1)))
        run(dist.gather, held(own[:2]), outs := empty(size) if on.me == 0 else None, root)
        same(torch.stack(outs), data[:, :2]) if on.me == 0 else None
        run(dist.scatter, out := empty(1)[0], list(map(held, own.split(2))) if on.me == 0 else None, root)
        same(out, data[0, mine])
        run(dist.reduce_scatter, first := empty(1)[0], list(map(held, own.split(2))))
        run(dist.reduce_scatter_tensor, second := empty(1)[0], held(own))
        same((first, second), (total[mine], total[mine]))
        run(dist.all_to_all_single, out := empty(), held(own))
        same(out, data[:, mine].flatten(0, 1))
        if torch.__version__ >= "2.13":
            run(dist.all_to_all, outs := empty(size), list(map(held, own.split(2))))
            same(torch.stack(outs), data[:, mine])
        run(dist.all_reduce_coalesced, outs := [held(own), held(own[:2])])
        same(outs, [total, total[:2]])
        if size > 1:
            sending = dist.P2POp(dist.isend, held(own), on.next, on.group)
            for work in dist.batch_isend_irecv(
                [sending, dist.P2POp(dist.irecv, out := empty(), on.previous, on.group)]
            ):
                work.wait()
            same(out, data[on.me - 1])
        for part, whole in placed:
            assert part is whole or int((whole != -1).sum()) <= part.numel(), "It wrote outside the view."
    dist.broadcast(spread := on.of(on.me, 1).expand(3) if on.me == 0 else on.zeros(3), root, on.group)
    same(spread, on.of(0, 1).expand(3))


@check
def collectives_show_in_the_profiler(on):
    if on.is_nccl:  # Profiling a GPU needs CUPTI.
        return
    value = on.of(on.me)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        for _ in range(4):
            dist.all_reduce(value, group=on.group)
    shapes = [each.input_shapes for each in profile.function_events if each.name == "gloo:all_reduce"]
    assert shapes == [[[6]]] * 4, shapes


@check
def coalesced(on):
    values = [on.of(on.me), on.of(on.me, 2)]
    dist.all_reduce_coalesced(values, group=on.group)
    same(values, [on.all().sum(0), on.all(2).sum(0)])
    for async_ops in (False, True):
        value, gathered, scattered = on.of(on.me), on.zeros(on.size * 6), on.zeros(1)
        for call, args in (
            (dist.all_reduce, (value,)),
            (dist.all_gather_into_tensor, (gathered, on.of(on.me))),
            (dist.reduce_scatter_tensor, (scattered, on.of(on.me, on.size))),
        ):
            with _coalescing_manager(on.group, async_ops=async_ops) as manager:
                call(*args, group=on.group)
            manager.wait()
        same((value, gathered, scattered[0]), (on.all().sum(0), on.all().flatten(), on.all(on.size).sum(0)[on.me]))
    if not on.is_nccl:
        outputs = [[on.zeros(6), on.zeros(2)] for _ in on.members]
        dist.all_gather_coalesced(outputs, [on.of(on.me), on.of(on.me, 2)], on.group)
        same(outputs, [[on.of(index), on.of(index, 2)] for index in range(on.size)])


@check
def objects(on):
    root, mine, everyone = on.members[0], "x" * on.me, ["x" * index for index in range(on.size)]
    gathered, at_root, shared, own = [None] * on.size, [None] * on.size, [{"from": on.me}], [None]
    dist.all_gather_object(gathered, mine, on.group)
    dist.gather_object(mine, at_root if on.me == 0 else None, root, on.group)
    dist.broadcast_object_list(shared, root, on.group)
    dist.scatter_object_list(own, everyone, root, on.group)
    assert (gathered, shared, own) == (everyone, [{"from": 0}], [mine])
    assert on.me > 0 or at_root == everyone
    if on.me == 0 and on.size > 1:
        dist.send_object_list(everyone, on.members[1], on.group)
    elif on.me == 1:
        assert dist.recv_object_list(at_root, root, on.group) == root and at_root == everyone


@check
def asynchronous_work(on):
    values = [on.of(on.me + step) for step in range(5)]
    works = [dist.all_reduce(value, group=on.group, async_op=True) for value in values]
    doubled = works[0].get_future().then(lambda future: future.value()[0] * 2)
    dist.barrier(on.group)
    same(doubled.wait(), on.all().sum(0) * 2)
    for step, work in reversed(list(enumerate(works))):
        assert work.wait() and work.is_completed()
        same(values[step], on.all().sum(0) + 10 * step * on.size)
    dist.barrier(on.group, async_op=True).wait()


@check
def send_and_receive(on):
    if on.size == 1:
        return
    for count in (0, 6, 2_000_000):
        value = on.zeros(count)
        ops = [
            dist.P2POp(dist.isend, on.of(on.me, count), on.next, on.group),
            dist.P2POp(dist.irecv, value, on.previous, on.group),
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        same(value, on.of((on.me - 1) % on.size, count))
    # A batch between two members needs no others, and memory that is not contiguous goes in its logical order.
    if on.me < 2:
        peer, value = on.members[1 - on.me], on.zeros(3, 2).t()
        ops = [
            dist.P2POp(dist.irecv, value, peer, on.group),
            dist.P2POp(dist.isend, on.of(on.me).view(2, 3), peer, on.group),
        ]
        for work in dist.batch_isend_irecv(ops) if type(on.group) is not dist.ProcessGroup else ():
            work.wait()
            assert work.is_success() and work.exception() is None
        assert type(on.group) is dist.ProcessGroup or torch.equal(value, on.of(1 - on.me).view(2, 3))
    if on.me == 0:
        dist.send(on.of(7), on.next, on.group)
    elif on.me == 1:
        value = on.zeros(6)
        assert dist.recv(value, on.previous, on.group) == on.previous
        same(value, on.of(7))


@check
def tags_and_any_source(on):
    if on.is_nccl or on.size == 1:
        return
    sends = [dist.isend(on.of(tag), on.next, on.group, tag) for tag in (1, 2)]
    second, first = on.zeros(6), on.zeros(6)
    dist.recv(second, on.previous, on.group, tag=2)
    assert dist.recv(first, None, on.group, tag=1) == on.previous
    same((first, second), (on.of(1), on.of(2)))
    assert all(work.wait() for work in sends)
    dist.monitored_barrier(on.group, timedelta(seconds=60))


def _functional(value, group):
    gathered = functional.all_gather_tensor(functional.all_reduce(value, "sum", group) + value, 0, group)
    turned = functional.all_to_all_single(gathered.view(group.size(), -1), None, None, group).flatten()
    return functional.broadcast(value, 0, group) + functional.reduce_scatter_tensor(turned, "sum", 0, group)


def _functional_oracle(on):
    return on.of(0) + (on.all().sum(0) * on.size + on.all().sum(0))


@check
def functional_collectives(on):
    same(_functional(on.of(on.me), on.group) + 0, _functional_oracle(on))
    ops, out = torch.ops._c10d_functional, on.zeros(on.size * 6)
    ops.wait_tensor(ops.all_gather_into_tensor_out(on.of(on.me), on.size, on.group.group_name, out=out))
    same(out, on.all().flatten())
    both = functional.all_reduce_coalesced([on.of(on.me), on.of(on.me, 2)], "sum", on.group)
    same([each + 0 for each in both], [on.all().sum(0), on.all(2).sum(0)])


def compiled(on, backend):
    def plain(value, group):
        value = value * 2
        dist.all_reduce(value, group=group)
        return value + 1

    same(torch.compile(plain, backend=backend, fullgraph=True)(on.of(on.me), on.group), on.all().sum(0) * 2 + 1)
    same(
        torch.compile(_functional, backend=backend, fullgraph=True)(on.of(on.me), on.group) + 0, _functional_oracle(on)
    )


def ray_collective(axes):
    """Every operation of ray.util.collective, on every kind of array."""
    from ray.util import collective
    from ray.util.collective.types import ReduceOp

    on, name = On(raypar.current().group(*axes)), raypar.current().ray_group(*axes)
    assert (collective.get_rank(name), collective.get_collective_group_size(name)) == (on.me, on.size)
    views = [lambda tensor: tensor]
    if on.device.type == "cuda" and importlib.util.find_spec("cupy"):  # The simulated device has no arrays of CuPy's.
        views.append(__import__("cupy").from_dlpack)
    elif not on.is_nccl:
        views.append(lambda tensor: tensor.numpy())
    for view in views:  # Checking the tensors shows that the arrays were not copied.
        total, most, shared, reduced, part = (on.of(on.me) for _ in range(5))
        gathered = on.zeros(on.size, 6)
        collective.allreduce(view(total), name)
        collective.allreduce(view(most), name, ReduceOp.MAX)
        collective.broadcast(view(shared), on.size - 1, name)
        collective.reduce(view(reduced), 0, name)
        collective.allgather([view(row) for row in gathered], view(on.of(on.me)), name)
        collective.reducescatter(view(part), [view(row + on.me) for row in on.all()], name)
        collective.barrier(name)
        same((total, most, shared, gathered), (on.all().sum(0), on.of(on.size - 1), on.of(on.size - 1), on.all()))
        same(part, on.of(on.me) * on.size + sum(range(on.size)))
        if on.me == 0:
            same(reduced, total)
        if on.me == 0 and on.size > 1:
            collective.send(view(on.of(9)), 1, name)
        elif on.me == 1:
            collective.recv(view(part), 0, name)
            same(part, on.of(9))
    return on.size


@check
def introspection(on):
    backend = raypar.current().process.groups.backend
    assert isinstance(on.group, dist.ProcessGroup)
    assert dist.get_backend(on.group) == on.group.name() == on.group._get_backend(on.device).name() == backend
    assert dist.get_global_rank(on.group, on.me) == dist.get_rank()
    assert dist.distributed_c10d._resolve_process_group(on.group.group_name) is on.group


class Groups:
    """Groups of every origin, held across calls as a model would hold them."""

    def __init__(self):
        me = raypar.current()
        mesh = dist.device_mesh.init_device_mesh(me.device.type, (1, me.world_size), mesh_dim_names=("a", "b"))
        self.groups = {
            "default": dist.group.WORLD,
            "axis": me.mesh.get_group("dp"),
            "new_group": dist.new_group(list(range(me.world_size))[-3:], backend=dist.get_backend()),
            "init_device_mesh": mesh.get_group("a"),
        }

    def run(self, name, *args):
        """Returns the number of groups that this rank checked."""
        members = [group for group in self.groups.values() if group is not dist.GroupMember.NON_GROUP_MEMBER]
        for group in members:
            (CHECKS.get(name) or globals()[name])(On(group), *args)
        return len(members)

"""What raypar assumes of torch and Ray. `make test-versions` runs this on the oldest and newest that pip may pick."""

import torch.distributed as dist

from raypar.comm.durable import DurableGroup

# These use no backend and no store, or call a method that is overridden.
HARMLESS = {"rank", "size", "group_name", "group_desc", "_set_group_name", "_set_group_desc", "bound_device_id"}
HARMLESS |= {"boxed", "unbox", "_id", "_backend_id", "_register_backend", "_set_default_backend"}
# These go over the registered backends, of which there are none, or raise that there is none.
HARMLESS |= {"abort", "_set_sequence_number_for_group", "_get_sequence_number_for_group", "_has_hooks"}
HARMLESS |= {"_register_on_completion_hook", "_wait_for_pending_works", "_enable_collectives_timing"}
HARMLESS |= {"use_pg_for_symm_mem_rendezvous", "_pybind11_conduit_v1_", "_add_ephemeral_timeout"}
HARMLESS |= {"unregister_abort_hook", "unregister_pre_hook", "unregister_post_hook"}


def test_every_method_of_torchs_group_is_overridden_or_known_to_be_harmless():
    kinds = (type, dist.ProcessGroup.BackendType)
    names = {name for name, value in vars(dist.ProcessGroup).items() if not isinstance(value, kinds)}
    assert {name for name in names - set(vars(DurableGroup)) - HARMLESS if not name.startswith("__")} == set()

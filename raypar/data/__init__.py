"""Data for any layout: the ranks of one dp replica get the same rows, and replicas get different ones.

`distributed_sampler` shares out a dataset that has a length, and `replica_batches` any iterable. `loaders` brings a
DataLoader's iterator back after a restore. For fine-tuning, `files` reads records, `chat_formats` makes messages of them,
and `chats` makes token ids and labels. `ray_data` runs a world's model over a Ray Data dataset.
"""

from raypar.data.chats import Chat, read_chats
from raypar.data.distributed_sampler import sampler
from raypar.data.files import read_text
from raypar.data.ray_data import map_rows
from raypar.data.replica_batches import batches

__all__ = ["Chat", "batches", "map_rows", "read_chats", "read_text", "sampler"]

"""Data for any layout: the ranks of one dp replica get the same rows, and replicas get different ones."""

from raypar.data.chats import Chat, read_chats
from raypar.data.files import read_text
from raypar.data.sampling import sampler
from raypar.data.sharing import batches

__all__ = ["Chat", "batches", "read_chats", "read_text", "sampler"]

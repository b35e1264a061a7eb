"""Folders on a disk or in an object store.

Start with `paths`, which makes either kind from what a user gives. `folders` has what differs between them, such as locks,
and `downloads` brings a model's files to this node.
"""

from raypar.storage.downloads import local_copy
from raypar.storage.folders import staged

__all__ = ["local_copy", "staged"]

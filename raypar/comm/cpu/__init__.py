"""The backend for CPU tensors. Members compare each operation before any data moves.

Start with `backend`, which has the members agree in a `handshake`, and then runs the operation through `shared_memory`
on one node, or else `gloo`. Sends and receives go over the sockets in `p2p`.
"""

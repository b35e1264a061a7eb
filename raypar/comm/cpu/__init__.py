"""The backend for CPU tensors: shared memory, Gloo and sockets. Members compare each operation before data moves."""

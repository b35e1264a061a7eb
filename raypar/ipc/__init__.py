"""What processes share or wait on: sockets, shared memory and semaphores."""

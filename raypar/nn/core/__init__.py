"""What the rest of `nn` shares: shards, collectives that autograd sees through, and random states."""

"""`nn.compare`: finding the first module of a sharded model that is wrong."""

"""The actor that holds one rank. It runs calls, holds spawned objects and captures output."""

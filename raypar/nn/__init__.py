"""Small, exact pieces that put a model on any layout. They run inside a rank, with or without Ray.

From the bottom up: `shards` says which part of a tensor a rank holds; `collectives` moves activations; `rng` keeps
random draws right; and `checks` notices ranks that disagree. `layers` has the sharded layers, and `models` applies them
to a whole model. `training`, `inference`, `weights` and `comparison` use such a model. Start with `layers/linear.py`.
"""

from raypar.layout.shares import partition_layers
from raypar.nn.checks.replicas import check_replicas
from raypar.nn.comparison.compare import compare
from raypar.nn.inference.engine import Answer, Engine
from raypar.nn.inference.generation import generate, rollout
from raypar.nn.inference.training_batch import batch_of
from raypar.nn.layers.context_parallel import gather_sequence, split_sequence, ulysses_attention
from raypar.nn.layers.experts import Experts, combine, dispatch
from raypar.nn.layers.linear import ColumnLinear, RowLinear, VocabEmbedding
from raypar.nn.layers.loss import vocab_cross_entropy
from raypar.nn.layers.sharded import ShardedLayer
from raypar.nn.models.fully_sharded import fully_shard
from raypar.nn.models.local_heads import LocalSizes
from raypar.nn.models.plans import plan_for
from raypar.nn.models.pretrained import from_pretrained
from raypar.nn.models.tensor_parallel import tensor_parallel
from raypar.nn.shards.parts import local_state_dict
from raypar.nn.training.gradients import clip_grad_norm, reduce_gradients
from raypar.nn.training.logprobs import logprobs
from raypar.nn.training.optimizer import optimizer
from raypar.nn.training.pipeline import Pipeline, pipeline
from raypar.nn.weights.checkpoint import load, save
from raypar.nn.weights.export import export
from raypar.nn.weights.kept_saves import checkpoints
from raypar.nn.weights.reshard import reshard

__all__ = [
    "Answer",
    "ColumnLinear",
    "Engine",
    "Experts",
    "LocalSizes",
    "Pipeline",
    "RowLinear",
    "ShardedLayer",
    "VocabEmbedding",
    "batch_of",
    "check_replicas",
    "checkpoints",
    "clip_grad_norm",
    "combine",
    "compare",
    "dispatch",
    "export",
    "from_pretrained",
    "fully_shard",
    "gather_sequence",
    "generate",
    "load",
    "local_state_dict",
    "logprobs",
    "optimizer",
    "partition_layers",
    "pipeline",
    "plan_for",
    "reduce_gradients",
    "reshard",
    "rollout",
    "save",
    "split_sequence",
    "tensor_parallel",
    "ulysses_attention",
    "vocab_cross_entropy",
]

"""TRL's trainers for supervised fine-tuning and for DPO, on any layout."""

from __future__ import annotations

import trl

from raypar.integrations.transformers import TrainerMixin

__all__ = ["DPOTrainer", "SFTTrainer"]


class SFTTrainer(TrainerMixin, trl.SFTTrainer):  # type: ignore[misc]
    """TRL's `SFTTrainer`, with `TrainerMixin`. A model that is given by its name is loaded sharded."""


class DPOTrainer(TrainerMixin, trl.DPOTrainer):  # type: ignore[misc]
    """TRL's `DPOTrainer`, with `TrainerMixin`. Its reference model is sharded too."""

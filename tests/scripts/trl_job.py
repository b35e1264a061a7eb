"""A script of TRL's, with raypar's class. Its last rank dies once, after step 3."""

import os
import signal
import sys

import datasets
from transformers import TrainerCallback
from trl import SFTConfig

import raypar
from raypar.integrations.trl import SFTTrainer


class Dying(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        me = raypar.current()
        if (state.global_step, me.rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, me.world_size - 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_log(self, args, state, control, logs, **others):
        if "loss" in logs:
            raypar.report(step=state.global_step, loss=logs["loss"])


model, out, texts = sys.argv[1:]
options = {"max_steps": 5, "save_steps": 1, "save_total_limit": 2, "logging_steps": 1, "learning_rate": 0.01}
options |= {"bf16": False, "per_device_train_batch_size": 3, "report_to": "tensorboard", "pad_to_multiple_of": None}
dataset = datasets.Dataset.from_dict({"text": texts.split(",")})
trainer = SFTTrainer(model, SFTConfig(out, **options), train_dataset=dataset, callbacks=[Dying()])
trainer.train(resume_from_checkpoint=True)
trainer.save_model()

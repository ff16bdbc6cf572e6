"""Trains with Lightning, which finds out by itself that it is a Slurm job. It knows nothing of Hirsel."""

import os
import time
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_train_start(self):
        environment = type(self.trainer._accelerator_connector.cluster_environment).__name__
        print(f"{environment} starts at step {self.global_step}", flush=True)

    def training_step(self, batch, _):
        if self.global_step == 3 and "SLURM_RESTART_COUNT" not in os.environ:
            Path("training").touch()
            while not self.trainer.received_sigterm:
                time.sleep(0.05)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator="cpu", max_steps=8, enable_checkpointing=False, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)))
print(f"done at step {trainer.global_step}")

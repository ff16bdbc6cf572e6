"""training.py KIND STEPS: a small run of a stock trainer, which prints the digest of its weights."""

import hashlib
import sys
import time

import torch


def train(kind, steps, pause=0.0, wrap=lambda trainer: trainer):
    """Shuffling and dropout make the weights depend on every generator and on the place in the data."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = [{"inputs": each, "labels": each.sum()} for each in torch.randn(50, 4)]
    network = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))

    def loss(inputs, labels):
        time.sleep(pause)
        return (network(inputs)[:, 0] - labels).square().mean()

    {"lightning": _lightning, "huggingface": _huggingface}[kind](network, loss, data, steps, wrap)
    return hashlib.sha256(
        b"".join(each.numpy().tobytes() for each in network.state_dict().values())
    ).hexdigest()


def _lightning(network, loss, data, steps, wrap):
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return loss(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    lightning.seed_everything(0, verbose=False)
    model = Model()
    model.network = network
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, **quiet)
    wrap(trainer).fit(model, torch.utils.data.DataLoader(data, 4, shuffle=True))


def _huggingface(network, loss, data, steps, wrap):
    import transformers

    class Model(torch.nn.Module):
        def forward(self, inputs, labels):
            return {"loss": loss(inputs, labels)}

    transformers.set_seed(0)
    model = Model()
    model.network = network
    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=4,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    wrap(transformers.Trainer(model, arguments, train_dataset=data)).train()


if __name__ == "__main__":
    print(train(sys.argv[1], int(sys.argv[2])))

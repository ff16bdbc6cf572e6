"""Trains a classifier of handwritten digits with Lightning."""

import argparse
import hashlib

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from hirsel.checkpoint import resumable


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--every", default="5m", help="how often to save")
    parser.add_argument("--output", default="classifier")
    args = parser.parse_args()

    lightning.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    training, validation = random_split(data, [0.8, 0.2])
    model = Classifier()
    best = lightning.pytorch.callbacks.ModelCheckpoint(args.output, monitor="accuracy", mode="max")
    trainer = lightning.Trainer(
        max_epochs=args.epochs, callbacks=[best], logger=False, enable_progress_bar=False
    )
    resumable(trainer, every=args.every)
    trainer.fit(model, DataLoader(training, 16, shuffle=True), DataLoader(validation, 64))

    weights = hashlib.sha256()
    for parameter in model.parameters():
        weights.update(parameter.detach().cpu().numpy().tobytes())
    print(f"the best accuracy is {best.best_model_score:.3f}")
    print(f"after {trainer.global_step} steps the weights are {weights.hexdigest()[:16]}")


if __name__ == "__main__":
    main()

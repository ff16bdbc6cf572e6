"""Trains a small neural network on scikit-learn's handwritten digits, on the CPU, and reports its score."""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import hirsel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=64, help="units in the hidden layer")
    parser.add_argument("--rate", type=float, default=0.01, help="the learning rate")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(pixels / 16, labels, stratify=labels, random_state=0)
    model = MLPClassifier([args.hidden], learning_rate_init=args.rate, batch_size=64, random_state=0)
    for epoch in range(1, args.epochs + 1):
        model.partial_fit(train_x, train_y, classes=range(10))
        print(f"epoch {epoch} loss {model.loss_:.4f}")
        hirsel.report(loss=model.loss_)
    accuracy = model.score(test_x, test_y)
    print(f"accuracy {accuracy:.4f}")
    hirsel.report(accuracy=accuracy)


if __name__ == "__main__":
    main()

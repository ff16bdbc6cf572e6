"""Tunes a small classifier with Optuna, with each trial on a share of a card.

    python examples/optuna/search.py --trials 40 --workers 8 --gpu 2GB

The study stays in this process, so it needs no database. A worker gets a trial's parameters and returns its
score, and each score informs the trials that follow.
"""

import argparse
from concurrent.futures import FIRST_COMPLETED, wait

import numpy
import optuna

import hirsel


def train(rate: float, width: int) -> float:
    """Fit one hidden layer to two rings of points, and return the loss on points that it has not seen."""
    random = numpy.random.default_rng(0)
    points = random.normal(size=(600, 2))
    inside = (numpy.linalg.norm(points, axis=1) < 1.2).astype(float)
    first, bias, second = random.normal(size=(2, width)), random.normal(size=width), numpy.zeros(width)

    def forward(batch):
        hidden = numpy.tanh(batch @ first + bias)
        return hidden, 0.5 + 0.5 * numpy.tanh(hidden @ second / 2)

    for _ in range(300):
        hidden, chance = forward(points[:400])
        error = (chance - inside[:400]) / 400
        back = numpy.outer(error, second) * (1 - hidden**2)
        second -= rate * hidden.T @ error
        first -= rate * points[:400].T @ back
        bias -= rate * back.sum(axis=0)
    return float(numpy.mean((forward(points[400:])[1] - inside[400:]) ** 2))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--trials", type=int, default=40)
parser.add_argument("--workers", type=int, default=8, help="how many trials run at once")
parser.add_argument("--gpu", default="2GB", help="what each worker gets; 0 is no GPU")
arguments = parser.parse_args()

study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0))
with hirsel.connect() as pool, pool.executor(gpu=arguments.gpu, max_workers=arguments.workers) as executor:
    running = {}
    while running or len(study.trials) < arguments.trials:
        while len(running) < arguments.workers and len(study.trials) < arguments.trials:
            trial = study.ask()
            rate, width = trial.suggest_float("rate", 0.01, 10, log=True), trial.suggest_int("width", 2, 64)
            running[executor.submit(train, rate, width)] = trial
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            study.tell(running.pop(future), future.result())

print(f"best of {len(study.trials)} trials: loss {study.best_value:.4f} with {study.best_params}")

"""Lists each node's GPUs, then runs train.py once on every node. Other options are passed to train.py."""

import argparse
import signal
import sys
from collections import defaultdict
from pathlib import Path

import hirsel

TRAIN = Path(__file__).resolve().with_name("train.py")
GIB = 2**30


def list_gpus(pool: hirsel.Pool) -> None:
    for node in pool.status()["nodes"]:
        print(f"{node['name']} ({node['state']})" + ("" if node["gpus"] else ": no GPU"))
        for card in node["gpus"]:
            free = max(0, card["memory_bytes"] - card["leased_bytes"] - card["foreign_bytes"])
            model = "simulated " * card["simulated"] + card["model"]
            room = f"{free / GIB:.1f} of {card['memory_bytes'] / GIB:.1f} GiB free"
            print(f"  card {card['index']}: {model}, {room if card['healthy'] else card['problem']}")


def follow(job: hirsel.Job) -> None:
    """Prints the ranks' output in whole lines, until the job ends."""
    unfinished: defaultdict[tuple[int, str], bytes] = defaultdict(bytes)
    for batch in job.output(follow=True):
        for chunk in batch["chunks"]:
            source = chunk["rank"], chunk["stream"]
            *lines, unfinished[source] = (unfinished[source] + chunk["data"]).split(b"\n")
            for line in lines:
                print(line.decode(errors="replace"), file=getattr(sys, chunk["stream"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--device-policy", default="cuda-preferred", help="or cpu-only, or cuda-required")
    parser.add_argument("--gpu", default="4GB", help="what a rank gets on a node with GPUs")
    args, others = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)

    with hirsel.connect(start=False) as pool:
        list_gpus(pool)
        job = pool.submit(
            [sys.executable, TRAIN, *others],
            name="federated",
            each_node=True,
            gpu=args.gpu,
            device_policy=args.device_policy,
        )
        try:
            print(f"job {job.id} is submitted, with {args.device_policy}")
            follow(job)
            result = job.wait()
        except KeyboardInterrupt:
            job.cancel()
            return 128 + signal.SIGINT

    for rank in result.ranks:
        leases = [f"{gpu['memory_bytes'] / GIB:.1f} GiB of card {gpu['index']}" for gpu in rank["gpus"]]
        print(f"rank {rank['rank']} ran on {rank['node']} with {', '.join(leases) or 'no GPU'}")
    print(f"job {job.id} {result.state}" + (f": {result.reason}" if result.reason else ""))
    return int(result.state != "succeeded")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except hirsel.HirselError as error:
        sys.exit(f"hirsel: {error}")

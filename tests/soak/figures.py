"""What a soak did, in numbers. No I/O."""

from collections import Counter

from soak.judge import MIB, TRAINERS
from soak.plan import LONG


def figures(evidence, struck):
    ranks = [life for life in evidence.lives if not life.job.startswith(("lease-", "booking-"))]
    resumes = {life.attempt: life.intents["resumed"] for life in ranks if "resumed" in life.intents}
    finished = [life for life in ranks if "finished" in life.intents]
    return {
        "faults": len(struck),
        "by kind": dict(sorted(Counter(fault.kind for fault in struck).items())),
        "long faults": sum(fault.lasts >= LONG for fault in struck),
        "jobs": dict(Counter(job.kind for job in evidence.accepted.values())),
        "attempts": len({(life.job, life.attempt) for life in ranks}),
        "leases": sum(life.job.startswith("lease-") for life in evidence.lives),
        "reservations": sum(life.job.startswith("booking-") for life in evidence.lives),
        "commands by exec, and those that ended well": [
            sum(isinstance(life.rank, str) for life in ranks),
            sum("heard" in life.intents for life in ranks),
        ],
        "floods whose logs were read": len(evidence.outputs),
        "trainers that finished": dict(
            Counter(kind for life in finished if (kind := life.job.partition("-")[0]) in TRAINERS)
        ),
        "resumes": len(resumes),
        "resumes past damage": sum(each["past_damage"] for each in resumes.values()),
        "MiB first, most, last": {
            daemon: [round(size / MIB) for size in (sizes[0], max(sizes), sizes[-1])]
            for daemon, sizes in evidence.memory.items()
        },
    }

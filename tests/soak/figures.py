"""What a soak did, in numbers. No I/O."""

from collections import Counter

from soak.judge import MIB
from soak.plan import LONG


def figures(evidence, struck):
    ranks = [life for life in evidence.lives if not life.job.startswith("lease-")]
    resumes = {life.attempt: life.intents["resumed"] for life in ranks if "resumed" in life.intents}
    return {
        "faults": len(struck),
        "by kind": dict(sorted(Counter(fault.kind for fault in struck).items())),
        "long faults": sum(fault.lasts >= LONG for fault in struck),
        "jobs": dict(Counter(kind for kind, _ in evidence.accepted.values())),
        "attempts": len({(life.job, life.attempt) for life in ranks}),
        "leases": len(evidence.lives) - len(ranks),
        "resumes": len(resumes),
        "resumes past damage": sum(each["past_damage"] for each in resumes.values()),
        "MiB first, most, last": {
            daemon: [round(size / MIB) for size in (sizes[0], max(sizes), sizes[-1])]
            for daemon, sizes in evidence.memory.items()
        },
    }

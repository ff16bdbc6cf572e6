#!/bin/sh
# This script is the prolog and the task prolog of any srun that a job without --launcher calls.
# As the prolog it explains the refusal, but some releases of Slurm launch the tasks even so.
# As the task prolog it fails each task before the program starts, but its message is discarded.

# A batch job that the job submits inherits these prologs, and may use its own allocation freely.
[ "$SLURM_JOB_ID" = "$SLURM_HIRSEL_ALLOCATION" ] || exit 0

echo "hirsel: this job may not call srun, whose tasks would run outside the CPUs and cards that the job holds" >&2
echo "        Run the program without srun, or submit the job with --launcher." >&2
exit 1

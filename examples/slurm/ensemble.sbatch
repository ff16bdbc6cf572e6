#!/bin/sh
#SBATCH --job-name=ensemble
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=00:15:00
#
# Packs serial, GPU and MPI jobs into one allocation. From the repository's root, with `hirsel`, its extra
# `mpi` and mpi4py installed:
#
#     sbatch examples/slurm/ensemble.sbatch
#
# Add your site's --partition, --account and --gpus-per-node. Results go to ensemble-JOBID/.
set -eu
examples=$PWD/examples/slurm
mkdir -p "ensemble-$SLURM_JOB_ID"
cd "ensemble-$SLURM_JOB_ID"
export HIRSEL_HOME="$PWD/home"

hirsel up

# One MPI job over every node, a stream of small ones, a hundred serial jobs, and four that like a GPU.
wide=$(hirsel submit --mpi --each-node --output 'wide.log' python "$examples/pi.py" 4000000)
small=$(hirsel submit --mpi -n 2 --array 1-5 python "$examples/pi.py" '{index}00000')
serial=$(hirsel submit --array 1-100 --output 'serial/{index}.txt' sh -c 'echo $(({index} * {index}))')
cards=$(hirsel submit --gpu 0.5 --device-policy cuda-preferred --array 1-4 \
    sh -c 'echo "task {index} on $HIRSEL_NODE has ${HIRSEL_GPU_UUIDS:-no GPU}"')
hirsel submit --name sum --after "$serial" --output sum.txt \
    sh -c 'cat serial/*.txt | awk "{ s += \$1 } END { print s }"' >/dev/null

hirsel up --until-idle

# The pool is down, and its jobs can still be read.
hirsel jobs --all
for job in "$wide" "$small" "$cards"; do hirsel logs "$job"; done
hirsel wait --all

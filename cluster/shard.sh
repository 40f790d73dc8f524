#!/usr/bin/env bash
#SBATCH --job-name=psistream
#SBATCH --cpus-per-task=8
#
# Runs one share of a pipeline: that of this Slurm array task, or of this MPI rank.
#
#   sbatch --array=0-15 cluster/shard.sh ensemble.toml [flags of psistream run]
#   mpirun --bind-to none -n 16 cluster/shard.sh ensemble.toml --threads 8
#
# PSISTREAM names the binary, if it is not on PATH.
set -u

if [ -n "${OMPI_COMM_WORLD_RANK:-}" ]; then
  shard=$OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE
elif [ -n "${PMI_RANK:-}" ]; then
  shard=$PMI_RANK/$PMI_SIZE
elif [ -n "${SLURM_ARRAY_TASK_ID:-}" ] && ((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 == SLURM_ARRAY_TASK_COUNT)); then
  shard=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$SLURM_ARRAY_TASK_COUNT
else
  echo "error: start this with mpirun, or with sbatch and an unbroken range such as --array=0-15" >&2
  exit 2
fi

# The scheduler signals psistream too. Stay alive until it has saved its restart points.
trap : TERM INT
"${PSISTREAM:-psistream}" run "$@" --shard "$shard"
status=$?

# An unresolved run is a result, and must not cancel the other ranks or the jobs that follow.
exit $((status == 3 ? 0 : status))

#!/bin/bash
# sbatch pretrain.sbatch, followed by the arguments of `fasthugs pretrain`
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
# Ten minutes before the limit, each rank gets a signal on which the run saves and stops.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec fasthugs pretrain "$@"' rank "$@"
code=$?

# 143: it saved on the signal. 138: the signal came between two stages or before the first. 75: it paused itself.
case $code in
    75 | 138 | 143) scontrol requeue "$SLURM_JOB_ID" ;;
    *) exit $code ;;
esac

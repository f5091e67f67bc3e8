#!/usr/bin/env bash
# Games × seeds as a Slurm job array. Submit it from the directory of dqn.py, with your virtual
# environment active. Arguments go to dqn.py. The array needs one task for each pair:
#
#   sbatch extras/sweep.sbatch --preset quick
#   GAMES="CartPole-v1 Acrobot-v1" SEEDS="0 1" SWEEP=runs/small sbatch --array=0-3 extras/sweep.sbatch
#
# Five minutes before the time limit the run is saved and the task requeues itself. A task that is
# preempted, requeued or submitted again resumes from its checkpoint.
#SBATCH --job-name=dqn
#SBATCH --array=0-8
#SBATCH --cpus-per-task=2
#SBATCH --mem=10G
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

read -ra games <<<"${GAMES:-PongNoFrameskip-v4 BreakoutNoFrameskip-v4 SeaquestNoFrameskip-v4}"
read -ra seeds <<<"${SEEDS:-0 1 2}"
task_count=$((${#games[@]} * ${#seeds[@]}))
if ((SLURM_ARRAY_TASK_ID >= task_count)); then
  echo "error: no game and seed for task $SLURM_ARRAY_TASK_ID; use --array=0-$((task_count - 1))" >&2
  exit 1
fi
game=${games[SLURM_ARRAY_TASK_ID / ${#seeds[@]}]}
seed=${seeds[SLURM_ARRAY_TASK_ID % ${#seeds[@]}]}
output_directory=${SWEEP:-runs/sweep}/${game//[\/:]/-}_seed$seed

# The flags are repeated on a resume, so that dqn.py refuses a directory from another experiment.
start_flag=--out
[[ -e $output_directory/checkpoint.pt ]] && start_flag=--resume
python dqn.py --env "$game" --seed "$seed" "$start_flag" "$output_directory" "$@" &
pid=$!

is_timed_out=
trap 'is_timed_out=1; kill -TERM $pid' USR1
trap 'kill -TERM $pid' TERM
# A signal ends `wait` early. Keep waiting, or Slurm would kill the run while it saves.
while wait $pid; status=$?; kill -0 $pid 2>/dev/null; do :; done
if [[ $is_timed_out && $status != 0 ]]; then
  scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit $status

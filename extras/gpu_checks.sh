#!/usr/bin/env bash
# Every check that needs an NVIDIA GPU: the CUDA tests, the speed beside Stable-Baselines3, and the
# paper's settings on each game. Run it in a clone, on Linux. Besides dqn.py's packages, it needs
# pytest, stable-baselines3 and opencv-python-headless.
#
#   bash extras/gpu_checks.sh
#   GAMES="Breakout Pong" STEPS=10e6 OUT=runs/gpu bash extras/gpu_checks.sh
#
# A second call resumes any unfinished game.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python -c "import torch; print(torch.cuda.get_device_name())"

python -m pytest -q tests/runner/test_cuda_runs.py \
  tests/extras/test_{parallel,device_replay,vector_atari,layouts,cuda_graphs}.py

benchmark=(python extras/benchmark.py --device cuda --steps 8192 QbertNoFrameskip-v4)
"${benchmark[@]}" --parallel --peer-envs 1,8,16

# With two CPU cores, as on Colab
cores=$(python -c "import os; print(*sorted(os.sched_getaffinity(0))[:2], sep=',')")
taskset -c "$cores" "${benchmark[@]}" --parallel
taskset -c "$cores" "${benchmark[@]}" --agent extras/cuda_graphs.py:CudaGraphs

for game in ${GAMES:-Breakout}; do
  directory=${OUT:-runs/gpu}/$game
  mode=--out
  [[ -e $directory/checkpoint.pt ]] && mode=--resume
  time python extras/parallel.py --env "${game}NoFrameskip-v4" --steps "${STEPS:-5e6}" "$mode" "$directory"
  python extras/parallel.py --evaluate "$directory/checkpoint.pt" --eval-cap 27000
done

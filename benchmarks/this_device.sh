#!/usr/bin/env bash
# Runs the tests, the benchmarks and the three paper presets on whatever device JAX finds.
#   pip install -e ".[dev,benchmark]" && benchmarks/this_device.sh DATA OUT
# DATA is as for reproduce.sh. The figures go to OUT, and a second call resumes the presets.
set -euo pipefail
data=$1 out=$2 here=$(dirname "$0")
mkdir -p "$out"

platforms=$(python -c '
import jax
print({"gpu": "cuda,cpu", "tpu": "tpu,cpu"}.get(jax.default_backend(), "cpu"))')
# One process, since each would take the accelerator. A failure does not stop the measurements.
status=0
JAX_PLATFORMS=$platforms pytest "$here/../tests" --numprocesses=0 | tee "$out/tests.txt" || status=1

python "$here/train_step.py" --json | tee "$out/train_step.json"
python "$here/encoder.py" --json | tee "$out/encoder.json"
for preset in mnist dsprites celeba; do
  started=$SECONDS
  "$here/reproduce.sh" "$data" "$out" "paper:$preset" | tee "$out/paper-$preset.txt"
  echo "paper-$preset: $((SECONDS - started)) seconds" | tee -a "$out/times.txt"
done
exit "$status"

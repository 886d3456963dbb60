#!/usr/bin/env bash
# Makes the runs behind docs/results.md. DATA holds mnist/, dsprites/ and celeba/.
#   benchmarks/reproduce.sh DATA RUNS [PART...]
# It resumes where it stopped. Afterwards: python benchmarks/tables.py RUNS
set -euo pipefail
data=$1 runs=$2 here=$(dirname "$0")
shift 2
declare -A source=([mnist]=$data/mnist [dsprites]=$data/dsprites/dsprites_subset.npz [celeba]=$data/celeba)
untuned=(--set releases.tuned=null --set default_release=indicator)

demo() { for seed in ${1:-0 1 2}; do specpriv demo --out "$runs/sprites-$seed" --seed "$seed"; done; }

laptop() {
  for name in ${1:-mnist dsprites}; do
    specpriv train "$name" --data "${source[$name]}" --out "$runs/$name"
    specpriv evaluate "$runs/$name"
  done
}

# Section 4.1. The presets' own runs are the beta-TCVAE.
objectives() {
  for name in ${1:-mnist dsprites}; do
    for objective in beta_vae factor_vae; do
      extra=(--set "autoencoder.objective=$objective")
      if [[ $objective == beta_vae ]]; then extra+=(--set autoencoder.beta=1); fi
      specpriv train "$name" --from "$runs/$name" --out "$runs/$name-$objective" "${untuned[@]}" "${extra[@]}"
      specpriv evaluate "$runs/$name-$objective"
    done
  done
}

faces() {
  for task in ${1:-Eyeglasses Male Smiling}; do
    specpriv train celeba --data "${source[celeba]}" --task "$task" --out "$runs/celeba"
    specpriv evaluate "$runs/celeba" --task "$task"
  done
}

# Tables 1 to 3: the paper's selection by psi and its arbitrary carrier.
tables() {
  for task in ${1:-Eyeglasses Male}; do
    releases=()
    for psi in 0.3 0.5 0.7 1.0; do releases+=(--set "releases.psi_${psi/./}={psi: $psi, carrier: sample}"); done
    if [[ $task == Male ]]; then
      releases+=(--set "audit.pan.swapped={task: 0.1, reconstruction: 0.2, private: 0.7}")
    else
      releases+=(--set audit.cnn_steps=1000)
    fi
    specpriv train celeba --task "$task" --out "$runs/celeba" "${releases[@]}"
    specpriv evaluate "$runs/celeba" --task "$task" --full
  done
}

# The printed lambda, trained to convergence on the laptop presets' networks.
printed() {
  for pair in mnist:digit dsprites:x_position celeba:Male; do
    name=${pair%:*} dropped=()
    for release in psi_03 psi_05 psi_07 psi_10; do dropped+=(--set "releases.$release=null"); done
    specpriv train "$name" --task "${pair#*:}" --from "$runs/$name" --out "$runs/printed-$name" \
      "${untuned[@]}" "${dropped[@]}" --set "releases.indicator={psi: 0.5, max_dims: null, carrier: sample}" \
      --set "indicator={calibrate: false, distance: norm, start: random, learning_rate: 0.1}"
  done
}

# The paper presets on a schedule short enough to show only that they run.
paper() {
  short="{max_steps: 4, batch_size: 16}"
  for pair in mnist:digit dsprites:x_position celeba:Male; do
    name=${pair%:*}
    specpriv train "paper-$name" --data "${source[$name]}" --task "${pair#*:}" --out "$runs/paper-$name" \
      --set data.max_images=300 --set "autoencoder=$short" --set "task_model=$short" \
      --set "indicator=$short" --set "tuning=$short"
  done
}

hide() {
  for split in ${1:-0 1 2}; do
    reuse=()
    if [[ $split == 0 ]]; then reuse=(--from "$runs/celeba"); fi
    specpriv train celeba --data "${source[celeba]}" --task Young --out "$runs/young-$split" "${reuse[@]}" \
      --set "data.split_seed=$split" --set releases.tuned.hide=Male --set releases.indicator=null \
      --set indicator.max_steps=1
    python "$here/hiding.py" "$runs/young-$split"
  done
}

pool() {
  for task in ${1:-Male Smiling}; do
    specpriv train celeba --task "$task" --from "$runs/celeba" --out "$runs/pool-$task" "${untuned[@]}" \
      --set "releases={psi_03: null, psi_05: null, psi_07: null, psi_10: null}" --set indicator.pool=1024
  done
}

# The walk-through of docs/own-model.md makes folder-resnet.
digits() {
  python "$here/../examples/mnist_folder.py" "${source[mnist]}" "$runs/digits"
  specpriv train folder --data "$runs/digits" --out "$runs/folder-digits"
  specpriv evaluate "$runs/folder-digits"
}

ablation() { python "$here/ablation.py" "$runs/celeba" "$runs/ablation"; }

if (($# == 0)); then set -- demo laptop objectives faces tables printed paper hide ablation pool digits; fi
# PART:ITEM, such as faces:Male, runs one item of a part.
for part in "$@"; do
  IFS=: read -r name item <<<"$part"
  "$name" "$item"
done

# specpriv train folder --data DIR [--task COLUMN] [--task-model model.onnx] --out runs/mine
# Your own photos, in minutes on two cores. Scores: docs/results.md.
# The task's images are never mirrored, since that changes what digits and signs mean.
default_release: tuned
data: {source: <folder>, size: 64, channels: 3}
autoencoder:
  band: 24
  whitening: 0.75
  encoder: hybrid
  decoder: spectrum
  start: principal
  widths: [24, 48, 64, 96]
  hidden: [256]
  latent: 96
  reconstruction: spectral
  spectral_exponent: 0.75
  noise_scale: 0.05
  beta: 2
  learning_rate: 3e-4
  max_steps: 300
  flip: true
task_model:
  widths: [24, 48, 64, 96]
  optimizer: muon
  learning_rate: 4e-3
  weight_decay: 0.05
  epochs: 100
  max_steps: 700
  shift: 3
  jitter: 0.2
indicator: {epochs: 100, max_steps: 100}
tuning:
  optimizer: muon
  learning_rate: 4e-3
  epochs: 100
  max_steps: 800
  shift: 3
  jitter: 0.2
releases:
  indicator: {kind: indicator, ranking: weighted, max_dims: 16, tolerance: 0.02}
  tuned: {kind: tuned}

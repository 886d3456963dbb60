# specpriv train mnist --out runs/mnist
# MNIST, in minutes on two cores. Scores: docs/results.md.
task: digit
default_release: tuned
data: {source: mnist, size: 28, channels: 1}
autoencoder:
  band: 12
  whitening: 0.3
  encoder: conv
  widths: [16, 32, 64]
  hidden: [256, 256]
  latent: 10
  beta: 2
  kl_start: 1
  kl_end: 4
  learning_rate: 2e-3
  max_steps: 2500
task_model: {widths: [16, 32, 64], optimizer: muon, learning_rate: 5e-3, max_steps: 1000, shift: 2}
tuning: {learning_rate: 3e-3, max_steps: 1500, shift: 2}
releases:
  indicator: {kind: indicator, tolerance: 0.03, max_dims: 8}
  tuned: {kind: tuned}

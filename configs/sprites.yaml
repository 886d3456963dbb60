# specpriv demo, which adds --set releases.indicator.bits=3
# Built-in sprites, in minutes on two cores. Scores: docs/results.md.
task: x_position
default_release: tuned
data: {source: sprites, size: 32, channels: 1, max_images: 12000}
autoencoder:
  band: 4
  hidden: [128, 128]
  latent: 10
  beta: 10
  kl_start: 36
  kl_end: 16
  learning_rate: 3e-3
  batch_size: 64
  epochs: 100
  max_steps: 3000
  rotation: 100
task_model: {widths: [8, 16, 32], optimizer: muon, learning_rate: 5e-3, batch_size: 64, max_steps: 500}
tuning: {learning_rate: 3e-3, batch_size: 64, max_steps: 600}
releases:
  indicator: {kind: indicator, tolerance: 0.05, max_dims: 4}
  tuned: {kind: tuned}

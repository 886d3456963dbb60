# specpriv train celeba --data DIR --task Male --out runs/celeba
# CelebA faces, in minutes on two cores. Scores: docs/results.md.
default_release: tuned
data: {source: celeba, size: 64, channels: 3, crop: 0.7191, crop_center_y: 0.53}  # 128 of 178 pixels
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
  epochs: 30
  max_steps: 700
  shift: 3
  flip: true
  jitter: 0.2
indicator: {max_steps: 100}
tuning:
  optimizer: muon
  learning_rate: 4e-3
  epochs: 30
  max_steps: 800
  shift: 3
  flip: true
  jitter: 0.2
releases:
  indicator: {kind: indicator, ranking: weighted, max_dims: 16, tolerance: 0.005}
  tuned: {kind: tuned}
audit: {private: [Wearing_Hat, Bald], cnn_steps: 600, pan_epochs: 1}

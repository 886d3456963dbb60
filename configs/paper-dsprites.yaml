# specpriv train paper-dsprites --out runs/paper-dsprites
# The paper's settings. On 20,000 of the sprites it takes 23 minutes of one CPU core, and the
# default release scores 0.94 with 2 of 10 dimensions.
# "ours" marks what the paper does not give. Optimisers are those that it gives for CelebA.
task: x_position
data: {source: dsprites, size: 64, channels: 1, test_fraction: 0.2}
autoencoder:
  encoder: conv  # ours
  decoder: conv  # ours
  hidden: [256]  # ours
  widths: [16, 16, 32, 32]  # ours
  band: 16  # ours
  whitening: 0.5  # ours
  beta: 80  # ours
  kl_start: 64  # ours
  kl_end: 64  # ours
  rotation: 100  # ours
  latent: 10
  objective: beta_tcvae
  optimizer: rmsprop
  momentum: 0.9  # RMSprop's alpha
  learning_rate: 3e-4
  decay: constant
  batch_size: 128
  epochs: 60  # ours
  max_steps: 5000  # ours
  gan:
    optimizer: sgd
    momentum: 0.9
    weight_decay: 1e-4
    learning_rate: 3e-4
    decay: constant
    weight: 0.1  # ours
    widths: [8, 16, 32]  # ours
task_model:
  architecture: resnet18
  epochs: 3  # ours, with Adam at 1e-3
  max_steps: 300  # ours
indicator:
  lam: 2
  delta: 1
  calibrate: false
  distance: batch_sum  # our reading of equation 8
  start: random
  optimizer: sgd
  momentum: 0.9
  weight_decay: 1e-4
  learning_rate: 1e-4
  decay: constant
  batch_size: 256
  epochs: 20
  max_steps: 150  # ours
  pool: 8192  # ours
tuning: {max_steps: 1000}  # ours
releases:
  indicator: {kind: indicator, ranking: weighted, tolerance: 0.03, max_dims: 4}  # ours
  psi_05: {kind: indicator, psi: 0.5, carrier: sample}
  tuned: {kind: tuned}  # ours
audit: {pan_epochs: 15, pan_width: 32, cnn_steps: 10000}

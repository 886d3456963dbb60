# specpriv train paper-mnist --out runs/paper-mnist
# The paper's settings. It takes 16 minutes of one CPU core, and the default release scores
# 0.93 with 9 of 10 dimensions.
# "ours" marks what the paper does not give. Optimisers are those that it gives for CelebA.
task: digit
data: {source: mnist, size: 28, channels: 1}
autoencoder:
  encoder: conv  # ours
  decoder: conv  # ours
  hidden: [512, 512]  # ours
  widths: [16, 32]  # ours
  band: 12  # ours
  whitening: 0.3  # ours
  beta: 2  # ours
  latent: 10
  objective: beta_tcvae
  optimizer: rmsprop
  momentum: 0.9  # RMSprop's alpha
  learning_rate: 3e-4
  decay: constant
  batch_size: 128
  epochs: 20  # ours
  gan:
    optimizer: sgd
    momentum: 0.9
    weight_decay: 1e-4
    learning_rate: 3e-4
    decay: constant
    weight: 0.1  # ours
task_model:
  architecture: resnet18
  epochs: 2  # ours, with Adam at 1e-3
  shift: 2  # ours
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
  epochs: 1  # ours
  max_steps: null
tuning: {max_steps: 1000}  # ours
releases:
  indicator: {kind: indicator, ranking: weighted, tolerance: 0.03, max_dims: 9}  # ours
  psi_05: {kind: indicator, psi: 0.5, carrier: sample}
  tuned: {kind: tuned}  # ours
audit: {pan_epochs: 15, pan_width: 32, cnn_steps: 10000}

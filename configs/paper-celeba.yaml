# specpriv train paper-celeba --out runs/paper-celeba --data DIR --task Male
# The paper's settings. On 25,452 of CelebA's faces it takes 67 minutes of one CPU core, and the
# default release scores 0.86 with 58 of 128 dimensions. All of CelebA has ten times the steps.
# "ours" marks what the paper does not give.
data: {source: celeba, size: 64, channels: 3, crop: 0.7191, crop_center_y: 0.53}  # the crop is ours
autoencoder:
  encoder: conv  # ours
  decoder: conv  # ours
  hidden: []  # ours
  widths: [16, 32, 32]  # ours
  negative_slope: 0.5  # ours: at the printed rate, plain ReLUs learn very slowly
  band: 32  # ours
  whitening: 0.5  # ours
  reconstruction: spectral  # ours
  spectral_exponent: 0.5  # ours
  flip: true  # ours
  beta: 6  # ours
  latent: 128
  objective: beta_tcvae
  optimizer: rmsprop
  momentum: 0.9  # RMSprop's alpha
  learning_rate: 3e-4
  decay: constant
  batch_size: 128
  epochs: 40
  gan:
    optimizer: sgd
    momentum: 0.9
    weight_decay: 1e-4
    learning_rate: 3e-4
    decay: constant
    weight: 0.1  # ours
task_model:
  architecture: resnet18
  epochs: 4  # ours, with Adam at 1e-3
  shift: 3  # ours
  jitter: 0.2  # ours
  flip: true  # ours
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
  max_steps: null
  pool: 32768  # ours: this many clean samples are made once, which saves a third of the time
tuning: {max_steps: 1000}  # ours
releases:
  indicator: {kind: indicator, ranking: weighted, max_dims: 64, tolerance: 0.01}  # ours
  psi_05: {kind: indicator, psi: 0.5, carrier: sample}
  psi_03: {kind: indicator, psi: 0.3, carrier: sample}
  psi_07: {kind: indicator, psi: 0.7, carrier: sample}
  psi_10: {kind: indicator, psi: 1, carrier: sample}
  tuned: {kind: tuned}  # ours
audit:
  private: [Wearing_Hat, Bald]
  pan_epochs: 15
  pan_width: 32  # ours
  cnn_steps: 10000  # ours

# specpriv train faces --data DIR --task Male --out runs/faces
# CelebA faces, on a frozen pretrained encoder. Scores: docs/results.md.
default_release: projected
data: {source: celeba, size: 64, channels: 3, crop: 0.7191, crop_center_y: 0.53}  # 128 of 178 pixels
encoder: {source: facebook/dinov2-small, size: 112}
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
indicator: {max_steps: 150}
releases:
  indicator: {kind: indicator, ranking: weighted, max_dims: 16, tolerance: 0.02}
  projected: {kind: projected}
  concepts: {kind: concepts}
audit:
  encoder: timm/resnet18.a1_in1k
  size: 112
  private: [Wearing_Hat, Bald]
  cnn_steps: 600
  pan_epochs: 1

# specpriv train light --data DIR [--task COLUMN] [--task-model model.onnx] --out runs/mine
# Ordinary photos, with a client of under 4 MB for phones and browsers. Scores: docs/results.md.
default_release: projected
data: {source: <folder>, size: 64, channels: 3}  # the size of the audit's thumbnails
encoder:
  source: timm/mobilenetv3_small_100.lamb_in1k
  size: 192
  features: 192
  spectrum: 64
  band: 8
  compact: true
task_model: {architecture: probe}
indicator: {epochs: 100, max_steps: 150}
releases:
  indicator: {kind: indicator, ranking: weighted, max_dims: 16, tolerance: 0.02}
  projected: {kind: projected}
  concepts: {kind: concepts}
audit: {encoder: timm/resnet18.a1_in1k, size: 112}

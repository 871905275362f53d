# HighFreqMI's weight, λ, in short runs of the tuned ViT recipe. docs/results.md has the outcome.
search: {recipe: small-vit, score_on: cross-validation}
set:
  train.steps: 50
  export.ema: false  # at weight 0 there is no teacher to export
grid:
  loss.hmi_weight: [0, 0.01, 0.1, 1]

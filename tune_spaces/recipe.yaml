# Ways to train a ViT without the views. The last is the recipe `small-vit`.
search: {recipe: careful}
set:
  model.mask_ratio: 0.25
  augment.min_scale: 0.6
  loss: {hmi_weight: 0.3, hmi_start: 0.1, aux_weight: 0, blocks_weight: 1, standardise_pairs: true}
  optimizer: {lr: 3.0e-4, layer_decay: 0.7, head_lr: 2.0e-3, freeze_encoder: 0}
  train: {batch_size: 16, steps: 75}
rows:
  - {}
  - {loss.hmi_weight: 1}
  - {loss.bound: donsker-varadhan}
  - {train.oversampling: 2, augment.min_scale: 0.2}
  - {loss: {hmi_weight: 0.1, hmi_start: 0.4, aux_weight: 0.1}}
  - {loss: {hmi_weight: 0.1, hmi_start: 0.4}, optimizer.layer_decay: 0.55}
  # With the paper's critic.
  - {loss: {hmi_weight: 0.1, hmi_start: 0.4, standardise_pairs: false}}
  - {loss: {hmi_weight: 0.1, hmi_start: 0.4, standardise_pairs: false}, optimizer.layer_decay: 0.55}
  - loss: {hmi_weight: 0.1, hmi_start: 0.4, standardise_pairs: false, blocks_weight: 10}
    optimizer: {freeze_encoder: 0.1}
  - loss: {hmi_weight: 0.1, hmi_start: 0.4, standardise_pairs: false, blocks_weight: 10}
    optimizer: {freeze_encoder: 0.1, lr: 6.0e-4, layer_decay: 0.8}
  - loss: {hmi_weight: 0.1, hmi_start: 0.4, standardise_pairs: false, blocks_weight: 10}
    optimizer: {freeze_encoder: 0.1}
    model.mask_ratio: 0.8
    train.steps: 225
  # The careful recipe.
  - loss: {hmi_weight: 0.1, hmi_start: 0.4, standardise_pairs: false, blocks_weight: 0, aux_weight: 0.1}
    optimizer: {freeze_encoder: 0.15, lr: 3.0e-5, layer_decay: 0.8, head_lr: 1.0e-3}
    model.mask_ratio: 0.8
    augment.min_scale: 0.2
    train: {batch_size: 64, steps: 60}
  # Changes to the first row again.
  - {train.steps: 327}
  - {train.steps: 327, loss.blocks_weight: 3, optimizer.lr: 2.0e-4}
  - {loss.patch_weight: 1}
  - augment: {min_scale: 0.9, brightness: 0.1, contrast: 0.1, saturation: 0.1}
  - augment: {min_scale: 0.9, brightness: 0.1, contrast: 0.1, saturation: 0.1}
    model.mask_ratio: 0.1
    loss: {hmi_weight: 0.1, blocks_weight: 3}
  # The winner.
  - {export: {ema: true, other_blends: [0.5]}, loss.teacher_momentum: 0.9}

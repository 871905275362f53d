# What names and defaults meant in earlier releases. By these, the jobs that were begun then are recognised.

# Each entry is one past meaning, and a recipe that it leaves out is today's. Before a recipe changes, it goes here.
recipes:
  # ab6ba27
  - small: &small
      extends: small-vit
      views: {join: true, textures: true, train_vit: false, features: 1024}
    base: {extends: base-vit, views: {join: true, textures: true, features: 1024}}
    demo: &demo
      model:
        encoder: timm:vit_tiny_patch16_224
        pretrained: false
        encoder_args: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2}
        image_size: 64
        decoder_depth: 1
        decoder_width: 48
        decoder_heads: 2
        critic_width: 128
      loss: {bound: infonce}
      optimizer: {lr: 2.0e-3}
      train: {epochs: 20, batch_size: 32, workers: 1, checkpoint_every: 100}
    demo-views:
      extends: *demo
      train: {epochs: 10}
      views: {join: true, textures: true, lesion_steps: 250, lesion_width: 12, features: 128}

  # ab6ba27, where a setting said how to train the ViT
  - small: {extends: *small, views: {train_vit: true}}

  # f53be84
  - small: {extends: small-vit}
    base: {extends: base-vit}

# The changes that turn today's built-in search spaces into ab6ba27's.
spaces:
  hmi_weight: {search.recipe: small-vit, search.score_on: cross-validation, train.steps: 50, export.ema: false}
  recipe: {search.score_on: cross-validation}
  teachers: {search.score_on: cross-validation}

# Of `lesions` and of `fit`.
defaults:
  network.steps: 1500
  network.lr: 4.0e-3
  views.network.steps: 1500
  views.network.lr: 4.0e-3

# Alone, this repeats the search's best candidate. After another --recipe, `extends` is left out.
frequency:
  cutoff: 49.61377799874796
  order: 3
  fov_threshold: 0.23960026104397272
  fov_sigma: 11.049003475305184
  boundary: 0.6055596593735998
  blur_sigma: 2.7916705872194507
  blur_radius: 0
  ratio: 0.08920818486569332
extends:
  model:
    encoder: timm:vit_tiny_patch16_224
    pretrained: false
    encoder_args:
      patch_size: 8
      embed_dim: 64
      depth: 3
      num_heads: 2
    image_size: 64
    decoder_depth: 1
    decoder_width: 48
    decoder_heads: 2
    critic_width: 128
  loss:
    bound: infonce
  optimizer:
    lr: 0.002
  train:
    epochs: 20
    batch_size: 32
    workers: 1
    checkpoint_every: 100

# A tiny ViT from random weights. It downloads nothing and takes about a minute on two cores.
model:
  encoder: timm:vit_tiny_patch16_224
  pretrained: false
  encoder_args: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2}
  image_size: 64
  decoder_depth: 1
  decoder_width: 48
  decoder_heads: 2
  critic_width: 128
loss:
  bound: infonce
optimizer:
  lr: 2.0e-3
train:
  epochs: 20
  batch_size: 32
  workers: 1
  checkpoint_every: 100

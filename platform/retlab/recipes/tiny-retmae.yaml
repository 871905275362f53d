# RetMAE with the paper's terms and phases, on a ViT small enough to train from random weights on a laptop.
model:
  encoder: timm:vit_tiny_patch16_224
  pretrained: false
  encoder_args: {patch_size: 8, embed_dim: 96, depth: 4, num_heads: 3}
  image_size: 96
  decoder_depth: 1
  decoder_width: 64
  decoder_heads: 2
  critic_width: 256
loss:
  bound: infonce
optimizer:
  lr: 1.5e-3
train:
  epochs: 25
  batch_size: 64

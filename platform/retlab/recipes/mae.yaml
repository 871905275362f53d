# The paper's baseline: a plain masked autoencoder.
loss:
  hmi_weight: 0

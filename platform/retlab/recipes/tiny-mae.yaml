# `tiny-retmae` without HighFreqMI. With one seed, the two start from the same weights and see the same images.
extends: tiny-retmae
loss:
  hmi_weight: 0

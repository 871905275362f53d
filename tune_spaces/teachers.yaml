# A search over teachers and planted lesions. First run `retlab lesions --data DATA --out runs/lesions`.
# Every trial shares the teachers' cached features.
search: {recipe: small-vit, trials: 60}
set:
  model.mask_ratio: 0.25
  augment: {min_scale: 0.8, brightness: 0.15, contrast: 0.15, saturation: 0.15}
  export.ema: false
  loss:
    reconstruction_weight: 0
    hmi_weight: 0
    blocks_weight: 0
    lesions_weight: 1
    teachers:
      blocks: {encoder: "start,readout=blocks+patches"}
      disc: {encoder: "start,image_size=126,readout=blocks+patches", view: disc, weight: 0.5}
      lesions: {encoder: runs/lesions, weight: 0.5}
      sharp: {encoder: "start,image_size=448,readout=blocks+patches", weight: 0}
      large: {encoder: "dinov2-base,readout=blocks+patches", weight: 0}
tpe:
  model.image_size: [224, 280, 336]
  model.mask_ratio: [0.1, 0.25, 0.5]
  train.epochs: [1, 2]
  optimizer.lr: {low: 5.0e-5, high: 5.0e-4, log: true}
  optimizer.layer_decay: {low: 0.6, high: 0.9}
  loss.hmi_weight: [0, 0.1]
  loss.lesions_weight: [0, 1, 5]
  loss.teachers.blocks.weight: [0.3, 1]
  loss.teachers.disc.weight: [0, 0.5, 1]
  loss.teachers.lesions.weight: [0, 0.5, 2]
  loss.teachers.sharp.weight: [0, 1]
  loss.teachers.large.weight: [0, 1]

# RetMAE with the auxiliary term. RET-CLIP's weights are a manual download:
#   --set loss.aux_encoder=ret-clip@PATH
loss:
  aux_weight: 0.01
  aux_encoder: ret-clip

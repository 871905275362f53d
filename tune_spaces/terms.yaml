# The default recipe, then without each of its terms, then with more of HighFreqMI.
set:
  train.epochs: 1
rows:
  - {}
  - {loss.hmi_weight: 0}
  - {loss.start_views_weight: 0}
  - {loss.lesions_weight: 0}
  - {loss.reconstruction_weight: 0}
  - {loss.hmi_weight: 0.1}
  - {loss.hmi_weight: 1}
  - {loss.hmi_weight: 0.1, loss.hmi_second_image: true}

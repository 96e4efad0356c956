defaults:
  - dreamer_v3
  - _self_

recurrent_size: 6144
hidden_size: 768
classes: 48
cnn_depth: 48

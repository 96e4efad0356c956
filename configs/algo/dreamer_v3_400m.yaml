defaults:
  - dreamer_v3
  - _self_

recurrent_size: 12288
hidden_size: 1536
classes: 96
cnn_depth: 96

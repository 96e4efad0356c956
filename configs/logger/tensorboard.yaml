name: tensorboard
every: 1000 # steps between lines of metrics.jsonl

accelerator: cpu # or cuda, mps, auto
strategy: auto # or ddp; both average the gradients of all ranks
devices: 1 # ranks on each node
num_nodes: 1 # above 1, start the run with torchrun
precision: 32-true # or bf16-mixed; auto: that on a GPU that has it

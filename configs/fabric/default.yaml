accelerator: cpu # or cuda, mps, auto
strategy: auto # ddp with several ranks, else single_device; or one of those, or ddp_spawn
devices: 1 # ranks on each node; or their GPUs, as [0,2]; auto: one for each GPU
num_nodes: 1 # above 1, start the run with srun or torchrun
precision: 32-true # or bf16-mixed, 16-mixed; auto: bf16-mixed on a GPU that has it
callbacks: [] # Fabric's own, each {_target_: module.Class, argument: value}

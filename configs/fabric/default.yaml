accelerator: cpu # or cuda, mps, auto
devices: 1
precision: 32-true # or bf16-mixed

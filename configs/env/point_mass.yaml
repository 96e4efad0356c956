# A batched task in torch, which runs on the agent's device.
id: small/PointMass-v0
vector: True
info_keys: [success]

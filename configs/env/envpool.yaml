# Needs the `envpool` extra. Choose another task with env.id=envpool/<task>.
id: envpool/HalfCheetah-v5
vector: True

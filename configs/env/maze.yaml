id: small/Maze-v0
info_keys: [cells]

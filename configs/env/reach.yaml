id: small/Reach-v0

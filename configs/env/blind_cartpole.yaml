id: small/BlindCartPole-v0

name: none # metrics.jsonl alone
every: 1000

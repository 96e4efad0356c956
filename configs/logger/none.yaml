name: none # metrics.jsonl alone

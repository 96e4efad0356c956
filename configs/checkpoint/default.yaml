every: 10_000 # steps; 0 or null: not by steps
every_minutes: null # also checkpoint when the last one is this old
background: True # write while training goes on
keep_last: 2 # null: keep all
resume_from: null # a run folder, one checkpoint, or auto
init_from: null # start a new run from the weights of this run or checkpoint; with *, the newest match
init_buffer: False # and from its buffer
replay_limit: 100_000 # the most steps of an episode that a resume replays

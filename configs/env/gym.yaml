# SheepRL's spelling for any Gymnasium environment: that of env.id, or else the experiment's.
{}

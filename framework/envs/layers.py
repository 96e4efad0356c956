"""The name under which `training` imports `seed_spaces`."""

from framework.envs.restore.layer_state import seed_spaces as seed_spaces

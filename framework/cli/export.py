"""The `export` command: writes a policy or a saved buffer in the formats of other programs."""

from dataclasses import replace
from pathlib import Path

from framework.cli.console import messages_on_stderr
from framework.config.command import Command
from framework.config.options import (
    EXPORT_TARGETS,
    POLICY_FORMATS,
    ExportOptions,
    only_path,
    read_options,
)
from framework.errors import ConfigError, FrameworkError, require

HELP = """\
Export    python -m framework export PATH to=policy.onnx
          the policy to .onnx or .pt2, or the buffer to .h5, .npz or minari:NAME-v0"""


def run(arguments: list[str]) -> int:
    if not any(word.lstrip("-").partition("=")[0] == "to" for word in arguments):
        raise ConfigError(f"Say where to, as in to=policy.onnx: {EXPORT_TARGETS}.")
    options, paths, overrides = read_options(ExportOptions, arguments)
    with messages_on_stderr():
        text = _export(only_path(paths), options, overrides)
    print(text)
    return 0


def _export(path: Path, options: ExportOptions, overrides: list[str]) -> str:
    """Writes the format that `options.to` names, and returns what to tell the user."""
    from framework.data import minari_datasets
    from framework.policy_export import export_policy
    from sheeprl_buffers import SnapshotError

    file = Path(options.to).expanduser()
    try:
        if options.to.startswith(minari_datasets.PREFIX):
            return _export_minari(path, options.to.removeprefix(minari_datasets.PREFIX), overrides)
        if file.exists() and not options.overwrite:
            raise ConfigError(f"{file} exists already. To replace it, add overwrite=True.")
        if file.suffix in POLICY_FORMATS:
            return export_policy(path, file, overrides=overrides)
        file.parent.mkdir(parents=True, exist_ok=True)
        return _export_rows(path, file)
    except (OSError, SnapshotError) as error:
        raise FrameworkError(f"Cannot export {path} to {options.to}: {error}") from None


def _export_rows(path: Path, file: Path) -> str:
    from framework.data import loading, npz_files

    h5py = None if file.suffix == ".npz" else require("h5py", "hdf5", "HDF5")
    snapshots = loading.snapshots_of(path)
    scale = loading.action_scale(snapshots[0])
    with loading.open_snapshots(snapshots, file.parent) as buffer:
        buffer.export_hdf5(file, "gzip") if h5py else npz_files.write(buffer, file, scale)
        if h5py and scale is not None:
            with h5py.File(file, "r+", locking=False) as written:
                written.attrs[loading.ACTION_SCALE] = scale
        return f"Wrote {buffer.n_stored:,} rows to {file}."


def _export_minari(path: Path, dataset_id: str, overrides: list[str]) -> str:
    from framework.checkpoint.checkpoint_folder import find_checkpoint
    from framework.checkpoint.trust import refuse_untrusted
    from framework.data import loading, minari_datasets
    from framework.data.checks import checked_episodes
    from framework.envs.make import spec_as_json
    from framework.spaces import Spaces

    if loading.is_snapshot(path):
        raise ConfigError(
            f"A Minari dataset needs the environment's spaces, and {path} is only a snapshot. Name "
            "its run or checkpoint."
        )
    checkpoint = find_checkpoint(path)
    command = Command(overrides)
    config = command.config(checkpoint.config())
    spaces = Spaces.from_state_dict(checkpoint.state()["spaces"], config.env)

    def env_spec() -> str:
        only_id = replace(config, env=replace(config.env, wrappers=[], kwargs={}))  # none is built
        refuse_untrusted(only_id, command, ["env"], checkpoint.path, path)
        return spec_as_json(config.env)

    with loading.open_snapshots(loading.snapshots_of(checkpoint.path)) as buffer:
        unstacked = map(spaces.preprocess.newest_frames, buffer.iter_episodes())  # of a rollout
        episodes = checked_episodes(unstacked, spaces, str(path))
        return minari_datasets.write(dataset_id, episodes, spaces, config, env_spec)

"""Records the attributes of an environment and its wrappers, restores them, and compares them.

A replay proves only that the rows so far are the same. The attributes also cover state that no row
has shown yet. Some values are local, and stay as this process has them: clock readings, handles,
and the settings that the constructor was given.

A *slot* is an attribute, an entry of a small dict, or the content of a list or array. It is named
by the path of its node followed by a *label*: `.name`, `['key']`, or nothing.
"""

import base64
import json
from collections.abc import Iterator
from typing import Any

from framework.envs.restore import files_and_threads, process_values
from framework.envs.restore.graph_writer import GraphWriter
from framework.envs.restore.nodes import Node, bytes_of, is_resource, paths_in, references
from framework.envs.restore.object_graph import MAX_BYTES, ObjectGraph
from framework.state import generators

Record = dict[str, Any]

_SMALL_BYTES = 2**16  # a larger array is stored only once it has changed, and else compared
_MADE_BY_SAVING = "._np_random", "._np_random_seed"  # Gymnasium makes them when first read
_FEW_KEYS = 100  # each entry of such a dict is judged by itself, as an attribute is


class AttributeRecorder:
    """Follows the attributes of one environment's `layers`. Make it before the first reset."""

    def __init__(self, layers: list[Any], with_state_dict: list[Any]) -> None:
        self._layers, self._with_state_dict = layers, with_state_dict
        self._clocks_at_start = [clock() for clock in process_values.CLOCKS]
        made = ObjectGraph(layers)
        self._constructed = made.texts
        # The generators that the constructors drew from. One with no seed is another each time.
        self._constructor_generators = {
            path: made.texts[path]
            for path, node in made.nodes.items()
            if node.kind == "generator" and generators.has_drawn(made.objects[path])
        }
        self._after_first_reset = _fingerprints(made)
        self._first_handles: dict[str, str] = {}
        self._process_slots: set[str] = set()  # whose values belong to this process

    def note_first_reset(self) -> None:
        """Remember what the first reset has made, and which of its values look like handles."""
        self._after_first_reset = _fingerprints(live := ObjectGraph(self._layers))
        for path, node in live.nodes.items():
            for label, value in _slots(node).items():
                where, leaves = path + label, process_values.leaves(value) if label else []
                if any(_may_be_local(live, where, leaf) for leaf in leaves):
                    self._first_handles[where] = json.dumps(value)

    def record(self) -> Record:
        """Read the attributes, as plain data for a checkpoint.

        Returns:
            nodes: Each node as JSON, by path.
            arrays: The bytes of the arrays that are small or have changed, in base 64.
            kept: The paths whose objects are still those of the first reset.
            deleted: The attributes that a node has lost since the first reset.
            constants: The labels of a node's slots that are as the constructor left them.
            drawn: The generators that the constructors drew from, as they were left.
            handles: The slots that looked like handles after the first reset, with their values.
            cost: How much work the reading was, in nodes.
        """
        live = ObjectGraph(self._layers)
        nodes, arrays, kept, deleted, constants = {}, {}, [], {}, {}
        for path, node in live.nodes.items():
            identity, digest, names = self._after_first_reset.get(path, (None, None, ()))
            is_unchanged = digest == hash(live.texts[path])
            nodes[path], limit = live.texts[path], _SMALL_BYTES if is_unchanged else MAX_BYTES
            if path in live.shared and is_unchanged and node.kind != "generator":
                nodes[path] = json.dumps(Node.unread(node.cls))  # part of the code
            elif node.kind == "array" and node.content["bytes"] <= limit:
                arrays[path] = base64.b64encode(bytes_of(live.objects[path])).decode()
            # Each reading makes its own `Variable`, which may get an earlier one's address.
            if identity == id(live.objects[path]) and node.kind != "variable":
                kept.append(path)
            if gone := [name for name in names if name not in node.attributes]:
                deleted[path] = gone
            if labels := self._constant_slots(live, path):
                constants[path] = labels
        return {
            "nodes": nodes,
            "arrays": arrays,
            "kept": kept,
            "deleted": deleted,
            "constants": constants,
            "drawn": self._constructor_generators,
            "handles": self._first_handles,
            "cost": live.cost,
        }

    def restore(self, record: Record) -> None:
        """Make the attributes as recorded, as far as that can be done."""
        record, _ = self._with_local_values(live := ObjectGraph(self._layers), record)
        nodes = _parse(record)
        differing = {path for path, _ in self._compare(live, nodes, record)} | {
            path for path, node in nodes.items() if _has_other_order(live.nodes.get(path), node)
        }
        GraphWriter(live, nodes, record, differing).apply()

    def differences(self, record: Record, plain_only: bool = False) -> list[str]:
        """List the attributes that are not as recorded.

        With `plain_only`, one that holds an object that cannot be read may have come or gone.
        """
        record, doubts = self._with_local_values(live := ObjectGraph(self._layers), record)
        found = self._compare(live, _parse(record), record, plain_only)
        return [where.rstrip(".") for where in (*(where for _, where in found), *doubts)]

    def not_repeated(self, record: Record) -> list[str]:
        """List the attributes, other than local ones, that a replay left with other values."""
        live = ObjectGraph(self._layers)
        for path, label, ours, theirs in _differing_slots(live, record):
            if _all_belong_to_process(live, path + label, _new_leaves(ours, theirs)):
                self._process_slots.add(path + label)
        record, _ = self._with_local_values(live, record)
        found = self._compare(live, _parse(record), record)
        return [
            where.rstrip(".")
            for path, where in found
            if path not in live.shared  # which other environments have changed meanwhile
            and where.removeprefix(path) not in _MADE_BY_SAVING
        ]

    def _constant_slots(self, live: ObjectGraph, path: str) -> list[str]:
        """The labels of a node's slots that are as the constructor left them."""
        if path not in self._constructed:
            return []
        now = _slots(live.nodes[path])
        if self._constructed[path] == live.texts[path]:
            return list(now)
        made = _slots(Node.from_json(self._constructed[path]))
        return [k for k in now if k in made and json.dumps(now[k]) == json.dumps(made[k])]

    def _with_local_values(self, live: ObjectGraph, record: Record) -> tuple[Record, list[str]]:
        """Put this process's local values into a record, in place of the saved ones.

        Returns:
            That record, and the slots whose local value is in doubt: rows may depend on it.
        """
        # A handle is what looked like one after the first reset, and was another in each process.
        first = self._first_handles
        self._process_slots |= {k for k in first if record["handles"].get(k, first[k]) != first[k]}
        is_unseeded = process_values.makes_unseeded_generators(live) or any(
            record["drawn"].get(path, state) != state
            for path, state in self._constructor_generators.items()
        )
        texts, doubts = dict(record["nodes"]), []
        for path, label, ours, theirs in _differing_slots(live, record):
            where, values = path + label, _new_leaves(ours, theirs)
            if self._is_local(live, path, label, ours) or _is_open_flag(
                live, record, path, label, theirs
            ):
                is_doubtful = is_unseeded and process_values.may_be_handle(where, ours)
            elif label in record["constants"].get(path, ()) and label in self._constant_slots(
                live, path
            ):
                # The constructor has set another value: a setting, unless it may have drawn it.
                if is_unseeded and self._can_overwrite(live, where, values):
                    continue
                is_array = not label and live.nodes[path].kind == "array"
                is_doubtful = is_unseeded or is_array or any(map(_has_many_digits, values))
            else:
                continue
            if is_doubtful and not _all_belong_to_process(live, where, values):
                doubts.append(where)
            texts[path] = json.dumps(node := _with_slot(Node.from_json(texts[path]), label, ours))
            for part in set(references(node)) - texts.keys():
                texts[part] = json.dumps(Node.unread(live.nodes[part].cls))
        return record | {"nodes": texts}, doubts

    def _is_local(self, live: ObjectGraph, path: str, label: str, value: Any) -> bool:
        """Whether a slot holds a handle, a clock reading or a number that a thread keeps."""
        if path + label in self._process_slots or process_values.is_clock_reading(
            value, self._clocks_at_start
        ):
            return True
        is_number = label.startswith(".") and type(value) in (int, float)
        return is_number and label[1:] in files_and_threads.assigned_by_threads(live.objects[path])

    def _can_overwrite(self, live: ObjectGraph, where: str, values: list[Any]) -> bool:
        """Whether a saved value may replace the one that the constructor set.

        Text and handles may name what only one process has, and a `state_dict` knows best.
        """
        layer = live.objects.get(where.partition(".")[0])
        if any(layer is other for other in self._with_state_dict):
            return False
        return not any(isinstance(x, str) or _may_be_local(live, where, x) for x in values)

    def _compare(
        self, live: ObjectGraph, nodes: dict[str, Node], record: Record, plain_only: bool = False
    ) -> Iterator[tuple[str, str]]:
        """Yield each difference as the path of its node, and that of the node or its attribute."""

        def is_unread(side: dict[str, Node], paths: Iterator[str]) -> bool:
            held = [side[path] for path in paths]
            return any(n.kind == "unread" or (plain_only and _is_native(n)) for n in held)

        for path, saved in nodes.items():
            if live.texts.get(path, record["nodes"][path]) == record["nodes"][path]:
                continue  # for a node that is missing, the one that held it differs
            now = Node.from_json(live.texts[path])
            if "unread" in (now.kind, saved.kind):
                continue
            if (now.kind, now.cls) != (saved.kind, saved.cls):
                yield path, path
                continue
            if _comparable_content(now, saved) != _comparable_content(saved, saved):
                holders = (live.nodes, references(now)), (nodes, references(saved))
                is_excused = now.kind != "sealed" and any(is_unread(*pair) for pair in holders)
                if not is_excused:
                    yield path, path
            for name in (*saved.attributes, *record["deleted"].get(path, ())):
                ours, theirs = (node.attributes.get(name, ["absent"]) for node in (now, saved))
                if json.dumps(ours) == json.dumps(theirs):
                    continue
                if not (
                    is_unread(live.nodes, paths_in(ours)) or is_unread(nodes, paths_in(theirs))
                ):
                    yield path, f"{path}.{name}"


def _fingerprints(live: ObjectGraph) -> dict[str, tuple[int, int, tuple[str, ...]]]:
    """For each node: its object's id, its text's hash, and its attributes' names."""
    return {
        path: (id(live.objects[path]), hash(live.texts[path]), tuple(node.attributes))
        for path, node in live.nodes.items()
    }


def _parse(record: Record) -> dict[str, Node]:
    return {path: Node.from_json(text) for path, text in record["nodes"].items()}


def _comparable_content(node: Node, saved: Node) -> str:
    """A node's content as text that can be compared.

    A set's order counts once it has shrunk, unless hashes of text or addresses decide it.
    """
    if node.kind != "set":
        return json.dumps(node.content)
    items = node.content["items"]
    is_ordered = saved.content["shrunk"] and all(map(_is_numeric, items))
    texts = list(map(json.dumps, items))
    return repr(texts if is_ordered else sorted(texts))


def _is_numeric(value: Any) -> bool:
    match value:
        case ["tuple", _, items]:
            return all(map(_is_numeric, items))
        case ["scalar", dtype, _]:
            return dtype[1] in "biuf"
    return isinstance(value, int | float)


def _has_other_order(live: Node | None, saved: Node) -> bool:
    return live is not None and live.kind == saved.kind == "set" and live.content != saved.content


def _is_native(node: Node) -> bool:
    """Whether a node is, or wraps, an object of another language."""
    return (node.kind == "sealed" and not node.attributes) or "this" in node.attributes


def _slots(node: Node) -> dict[str, Any]:
    """The values in a node, by their labels."""
    slots = {f".{name}": value for name, value in node.attributes.items()}
    if node.kind == "dict" and len(items := node.content["items"]) <= _FEW_KEYS:
        slots |= {f"[{key!r}]": value for key, value in items if isinstance(key, str)}
    if node.kind in ("list", "deque", "dict", "array"):
        slots[""] = node.content
    return slots


def _with_slot(node: Node, label: str, value: Any) -> Node:
    if label.startswith("."):
        return node._replace(attributes=node.attributes | {label[1:]: value})
    if label:
        items = [[k, value if f"[{k!r}]" == label else old] for k, old in node.content["items"]]
        value = node.content | {"items": items}
    return node._replace(content=value)


def _differing_slots(live: ObjectGraph, record: Record) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield the path and label of each slot that differs, with its live and its saved value."""
    for path, text in record["nodes"].items():
        if live.texts.get(path, text) == text:
            continue
        now, saved = Node.from_json(live.texts[path]), Node.from_json(text)
        if (now.kind, now.cls) != (saved.kind, saved.cls):
            continue
        ours, theirs = _slots(now), _slots(saved)
        if ours.keys() == theirs.keys() and any(label.startswith("[") for label in ours):
            del ours[""]  # its entries say it all
        for label, value in ours.items():
            if label in theirs and json.dumps(value) != json.dumps(theirs[label]):
                yield path, label, value, theirs[label]


def _new_leaves(ours: Any, theirs: Any) -> list[Any]:
    known = set(process_values.leaves(theirs))
    return [value for value in process_values.leaves(ours) if value not in known]


def _all_belong_to_process(live: ObjectGraph, where: str, values: list[Any]) -> bool:
    return bool(values) and all(
        process_values.belongs_to_process(live, where, value) for value in values
    )


def _is_open_flag(live: ObjectGraph, record: Record, path: str, label: str, saved: Any) -> bool:
    """Whether this flag says that a file or the like is open, which it is not yet here."""
    if saved is not True:
        return False
    attributes = Node.from_json(record["nodes"][path]).attributes
    held = paths_in(*map(attributes.get, process_values.assigned_together_with(live, label[1:])))
    lacking = (record["nodes"][part] for part in held if part not in live.nodes)
    return any(is_resource(Node.from_json(text)) for text in lacking)


def _may_be_local(live: ObjectGraph, where: str, value: Any) -> bool:
    return process_values.may_be_handle(where, value) or process_values.belongs_to_process(
        live, where, value
    )


def _has_many_digits(value: Any) -> bool:
    """Whether a number looks drawn or measured, and not typed by a person."""
    return isinstance(value, float) and float(f"{value:.6g}") != value

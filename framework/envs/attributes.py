"""Records the attributes of an environment and its wrappers, puts them back, and compares them.

Replay shows only that the rows so far are the same. This covers what has not shown yet.
"""

import base64
import json
from collections.abc import Iterator
from typing import Any

from framework.envs import origins, resources
from framework.envs.reach import MAX_BYTES, Node, Reach, bytes_of
from framework.envs.rebuild import Rebuild, is_resource, paths_in, references
from framework.state import generators

Record = dict[str, Any]

_SMALL_BYTES = 2**16  # a larger array is stored only once it has changed, and else compared
_MADE_BY_SAVING = "._np_random", "._np_random_seed"  # Gymnasium makes them when first read
_FEW_KEYS = 100  # each entry of such a dict is judged by itself, as an attribute is


class Attributes:
    """A slot is an attribute, an entry of a small dict, or the content of a list or array.

    Its key is the path of its node and a label: `.name`, `['key']`, or none.
    """

    def __init__(self, layers: list[Any], with_state_dict: list[Any]) -> None:
        self._layers, self._with_state_dict = layers, with_state_dict
        self._made_at = [clock() for clock in origins.CLOCKS]
        made = Reach(layers)
        self._made = made.texts
        #: The generators that the constructors drew from. One with no seed is another each time.
        self._drawn = {
            path: made.texts[path]
            for path, node in made.nodes.items()
            if node.kind == "generator" and generators.has_drawn(made.objects[path])
        }
        # Each node after the first reset: its object's id, its text's hash, its attributes' names.
        self._first = _summary(made)
        self._first_handles: dict[str, str] = {}
        self._left: set[str] = set()  # slots that are this process's own

    def note_first_reset(self) -> None:
        self._first = _summary(live := Reach(self._layers))
        for path, node in live.nodes.items():
            for label, value in _slots(node).items():
                where, leaves = path + label, origins.leaves(value) if label else []
                if any(_may_be_own(live, where, leaf) for leaf in leaves):
                    self._first_handles[where] = json.dumps(value)

    def record(self) -> Record:
        live = Reach(self._layers)
        nodes, arrays, kept, deleted, constants = {}, {}, [], {}, {}
        for path, node in live.nodes.items():
            identity, digest, names = self._first.get(path, (None, None, ()))
            is_unchanged = digest == hash(live.texts[path])
            nodes[path], limit = live.texts[path], _SMALL_BYTES if is_unchanged else MAX_BYTES
            if path in live.shared and is_unchanged and node.kind != "generator":
                nodes[path] = json.dumps(Node("unread", node.cls, None, {}))  # part of the code
            elif node.kind == "array" and node.content["bytes"] <= limit:
                arrays[path] = base64.b64encode(bytes_of(live.objects[path])).decode()
            if identity == id(live.objects[path]):
                kept.append(path)
            if gone := [name for name in names if name not in node.attributes]:
                deleted[path] = gone
            if labels := self._constants(live, path):
                constants[path] = labels
        parts = {"nodes": nodes, "arrays": arrays, "kept": kept, "deleted": deleted}
        parts |= {"constants": constants, "drawn": self._drawn, "handles": self._first_handles}
        return parts | {"cost": live.cost}

    def put_back(self, record: Record) -> None:
        record, _ = self._adapt(live := Reach(self._layers), record)
        nodes = _parse(record)
        differing = {path for path, _ in self._compare(live, nodes, record)} | {
            path for path, node in nodes.items() if _has_other_order(live.nodes.get(path), node)
        }
        Rebuild(live, nodes, record, differing).apply()

    def differences(self, record: Record, plain_only: bool = False) -> list[str]:
        """The attributes that are not as recorded.

        With `plain_only`, one that holds an object that cannot be read may have come or gone.
        """
        record, doubts = self._adapt(live := Reach(self._layers), record)
        found = self._compare(live, _parse(record), record, plain_only)
        return [where.rstrip(".") for where in (*(where for _, where in found), *doubts)]

    def unexplained(self, record: Record) -> list[str]:
        """What a replay from recorded attributes did not repeat, other than clocks and handles."""
        live = Reach(self._layers)
        for path, label, ours, theirs in _differing_slots(live, record):
            if _is_of_the_process(live, path + label, _new_leaves(ours, theirs)):
                self._left.add(path + label)
        record, _ = self._adapt(live, record)
        found = self._compare(live, _parse(record), record)
        return [
            where.rstrip(".")
            for path, where in found
            if path not in live.shared  # which other environments have changed meanwhile
            and where.removeprefix(path) not in _MADE_BY_SAVING
        ]

    def _constants(self, live: Reach, path: str) -> list[str]:
        """The labels of a node's slots that are as the constructor left them."""
        if path not in self._made:
            return []
        now = _slots(live.nodes[path])
        if self._made[path] == live.texts[path]:
            return list(now)
        made = _slots(Node(*json.loads(self._made[path])))
        return [k for k in now if k in made and json.dumps(now[k]) == json.dumps(made[k])]

    def _adapt(self, live: Reach, record: Record) -> tuple[Record, list[str]]:
        """The record with this process's own values, and those of them that rows may depend on."""
        # A handle is what looked like one after the first reset, and was another in each process.
        first = self._first_handles
        self._left |= {k for k in first if record["handles"].get(k, first[k]) != first[k]}
        is_unseeded = origins.makes_passing_generators(live) or any(
            record["drawn"].get(path, state) != state for path, state in self._drawn.items()
        )
        texts, doubts = dict(record["nodes"]), []
        for path, label, ours, theirs in _differing_slots(live, record):
            where, values = path + label, _new_leaves(ours, theirs)
            if self._is_own(live, path, label, ours) or _is_guard(
                live, record, path, label, theirs
            ):
                is_doubtful = is_unseeded and origins.may_be_handle(where, ours)
            elif label in record["constants"].get(path, ()) and label in self._constants(
                live, path
            ):
                # The constructor has set another value: a setting, unless it may have drawn it.
                if is_unseeded and self._can_overwrite(live, where, values):
                    continue
                is_array = not label and live.nodes[path].kind == "array"
                is_doubtful = is_unseeded or is_array or any(map(_has_many_digits, values))
            else:
                continue
            if is_doubtful and not _is_of_the_process(live, where, values):
                doubts.append(where)
            texts[path] = json.dumps(
                node := _with_slot(Node(*json.loads(texts[path])), label, ours)
            )
            for part in set(references(node)) - texts.keys():
                texts[part] = json.dumps(Node("unread", live.nodes[part].cls, None, {}))
        return record | {"nodes": texts}, doubts

    def _is_own(self, live: Reach, path: str, label: str, value: Any) -> bool:
        if path + label in self._left or origins.is_clock_reading(value, self._made_at):
            return True
        is_number = label.startswith(".") and type(value) in (int, float)
        return is_number and label[1:] in resources.set_by_threads(live.objects[path])

    def _can_overwrite(self, live: Reach, where: str, values: list[Any]) -> bool:
        """Text and handles may name what only one process has, and a `state_dict` knows best."""
        layer = live.objects.get(where.partition(".")[0])
        if any(layer is other for other in self._with_state_dict):
            return False
        return not any(isinstance(x, str) or _may_be_own(live, where, x) for x in values)

    def _compare(
        self, live: Reach, nodes: dict[str, Node], record: Record, plain_only: bool = False
    ) -> Iterator[tuple[str, str]]:
        """The path of each node that differs, and that of its attribute, if it is one that does."""

        def is_unread(side: dict[str, Node], paths: Iterator[str]) -> bool:
            held = [side[path] for path in paths]
            return any(n.kind == "unread" or (plain_only and _is_foreign(n)) for n in held)

        for path, saved in nodes.items():
            if live.texts.get(path, record["nodes"][path]) == record["nodes"][path]:
                continue  # for a node that is missing, the one that held it differs
            now = Node(*json.loads(live.texts[path]))
            if "unread" in (now.kind, saved.kind):
                continue
            if (now.kind, now.cls) != (saved.kind, saved.cls):
                yield path, path
                continue
            if _content(now, saved) != _content(saved, saved):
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


def _summary(live: Reach) -> dict[str, tuple[int, int, tuple[str, ...]]]:
    return {
        path: (id(live.objects[path]), hash(live.texts[path]), tuple(node.attributes))
        for path, node in live.nodes.items()
    }


def _parse(record: Record) -> dict[str, Node]:
    return {path: Node(*json.loads(text)) for path, text in record["nodes"].items()}


def _content(node: Node, saved: Node) -> str:
    """A set's order counts once it has shrunk, unless hashes of text or addresses decide it."""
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


def _is_foreign(node: Node) -> bool:
    """Whether it is, or wraps, an object of another language."""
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


def _differing_slots(live: Reach, record: Record) -> Iterator[tuple[str, str, Any, Any]]:
    """The path and label of each, with its value here and in the record."""
    for path, text in record["nodes"].items():
        if live.texts.get(path, text) == text:
            continue
        now, saved = Node(*json.loads(live.texts[path])), Node(*json.loads(text))
        if (now.kind, now.cls) != (saved.kind, saved.cls):
            continue
        ours, theirs = _slots(now), _slots(saved)
        if ours.keys() == theirs.keys() and any(label.startswith("[") for label in ours):
            del ours[""]  # its entries say it all
        for label, value in ours.items():
            if label in theirs and json.dumps(value) != json.dumps(theirs[label]):
                yield path, label, value, theirs[label]


def _new_leaves(ours: Any, theirs: Any) -> list[Any]:
    known = set(origins.leaves(theirs))
    return [value for value in origins.leaves(ours) if value not in known]


def _is_of_the_process(live: Reach, where: str, values: list[Any]) -> bool:
    return bool(values) and all(origins.is_of_the_process(live, where, value) for value in values)


def _is_guard(live: Reach, record: Record, path: str, label: str, saved: Any) -> bool:
    """Whether this flag says that a file or the like is open, which it is not yet here."""
    if saved is not True:
        return False
    attributes = Node(*json.loads(record["nodes"][path])).attributes
    held = paths_in(*map(attributes.get, origins.set_along_with(live, label[1:])))
    lacking = (record["nodes"][part] for part in held if part not in live.nodes)
    return any(is_resource(Node(*json.loads(text))) for text in lacking)


def _may_be_own(live: Reach, where: str, value: Any) -> bool:
    return origins.may_be_handle(where, value) or origins.is_of_the_process(live, where, value)


def _has_many_digits(value: Any) -> bool:
    """As a number has that was drawn or measured, and not typed."""
    return isinstance(value, float) and float(f"{value:.6g}") != value

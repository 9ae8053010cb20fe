"""An immutable mapping that is cheap to change, however large it is."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

V = TypeVar("V")

_LEAF_SIZE = 32
_BITS = 4
_DEEPEST = 32 // _BITS


class HashTrie(Mapping[str, V]):
    """Each node is a small dict or a tuple of 16 nodes. A change copies only the path to its key.

    Keys are hashed with CRC-32, because Python's string hash differs between processes and a replay
    must give the same result in any process.
    """

    __slots__ = ("_root",)

    def __init__(self, items: Mapping[str, V] | None = None) -> None:
        self._root: Any = {}
        for key, value in (items or {}).items():
            self._root = _changed(self._root, key, value, _hash(key), 0)

    def __getitem__(self, key: str) -> V:
        node, bits = self._root, _hash(key)
        while type(node) is tuple:
            node, bits = node[bits & 15], bits >> _BITS
        value: V = node[key]
        return value

    def __iter__(self) -> Iterator[str]:
        return (key for leaf in _leaves(self._root) for key in leaf)

    def __len__(self) -> int:
        return sum(map(len, _leaves(self._root)))

    def __repr__(self) -> str:
        return f"HashTrie({dict(self)!r})"

    def changed(self, key: str, value: V | None) -> Self:
        """A copy in which `key` maps to `value`. If `value` is None, the key is removed."""
        if value is None and key not in self:
            return self
        copy = type(self)()
        copy._root = _changed(self._root, key, value, _hash(key), 0)
        return copy


def _hash(key: str) -> int:
    return zlib.crc32(key.encode("utf-8", "surrogatepass"))


def _changed(node: Any, key: str, value: Any, bits: int, depth: int) -> Any:
    if type(node) is tuple:
        slot = (bits >> depth * _BITS) & 15
        return (*node[:slot], _changed(node[slot], key, value, bits, depth + 1), *node[slot + 1 :])
    leaf = {**node, key: value}
    if value is None:
        del leaf[key]
    if len(leaf) <= _LEAF_SIZE or depth == _DEEPEST:
        return leaf
    children: list[dict[str, Any]] = [{} for _ in range(16)]
    for each, item in leaf.items():
        children[(_hash(each) >> depth * _BITS) & 15][each] = item
    return tuple(children)


def _leaves(node: Any) -> Iterator[dict[str, Any]]:
    if type(node) is tuple:
        for child in node:
            yield from _leaves(child)
    else:
        yield node

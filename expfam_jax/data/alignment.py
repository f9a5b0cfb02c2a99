"""Pairing labeled arguments: rows by their pandas index, and parameters by name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from expfam_jax.core.pytree import is_traced
from expfam_jax.data import frames
from expfam_jax.data.arrays import Numbers, read_numbers


def require_same_index(**arguments: Any) -> None:
    """Check that all pandas objects among the row-wise `arguments` have equal indexes.

    Rows are never reordered: a default index on one argument may mean either labels or positions. Arguments
    with no index, None included, are paired by position. Pass `**{name: value}` for any other name.

    Raises:
        ValueError: if two indexes differ.
    """
    _require_same_index_in_batches(arguments)
    indexed = [(name, frames.get_index(value)) for name, value in arguments.items()]
    indexed = [(name, index) for name, index in indexed if index is not None]
    for name, index in indexed[1:]:
        first_name, first_index = indexed[0]
        if index.equals(first_index):
            continue
        labels = first_index.tolist(), index.tolist()
        difference = f"their lengths are {len(first_index):,} and {len(index):,}"
        if len(index) == len(first_index):
            pairs = enumerate(zip(*labels, strict=True))
            if (row := next((row for row, pair in pairs if not _is_same_label(*pair)), None)) is None:
                continue  # Only the dtypes differ.
            difference = f"row {row} has the labels {labels[0][row]!r} and {labels[1][row]!r}"
        raise ValueError(
            f"{first_name} and {name} have different indexes ({difference}), so the pairing of their rows is "
            "ambiguous. Align them with `.reindex()`, or pass `.to_numpy()` to pair them by position."
        )


def _require_same_index_in_batches(arguments: dict[str, Any]) -> None:
    """Check each Series in a list, which is one data set of a batch, against the other arguments."""
    batches = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, list | tuple) and value and frames.get_index(value[0]) is not None
    }
    shared = {name: value for name, value in arguments.items() if frames.get_index(value) is not None}
    for index, entries in enumerate(zip(*batches.values(), strict=False)):
        # A Series of another length is one vector-valued observation, and its index names the components.
        if all(np.shape(entry)[:1] == (len(value),) for entry in entries for value in shared.values()):
            named_entries = {f"{name}[{index}]": entry for name, entry in zip(batches, entries, strict=True)}
            require_same_index(**named_entries, **shared)


def order_by_name(value: Any, names: Sequence[Any], name: str, *, generated_names: bool = False) -> Any:
    """Convert a dict, a Series or a data frame's columns to an array with `names` along its last axis.

    Any other `value` is returned unchanged, as is a Series or data frame labeled 0, 1, 2, ...

    Args:
        value: an argument with one entry for each statistic, coefficient or class.
        names: the expected labels. They are compared as strings.
        name: the name of `value` in error messages.
        generated_names: True if the user did not choose `names`, as for "phi[0]" or "x0". A Series or data
            frame that has none of them is then read by position.

    Raises:
        ValueError: if a label is unknown, missing or duplicated.
    """
    if isinstance(value, Numbers) or (entries := frames.get_named_entries(value)) is None:
        return value
    labels = Labels.from_value(value)
    indices = labels.match_names(names, name, generated_names=generated_names)
    return value if indices is None else stack_entries([entries[index] for index in indices], name)


def order_by_statistic(value: Any, names: Sequence[str], name: str) -> Any:
    """Apply `order_by_name` with the `names` of a family's statistics."""
    return order_by_name(value, names, name, generated_names=has_generated_names(names))


def has_generated_names(statistic_names: Sequence[str]) -> bool:
    """Return whether these are the default names of a family's statistics, or of a table's columns."""
    return statistic_names[0] in ("phi[0]", "column 0")


def stack_entries(entries: list[tuple[Any, Any]], name: str) -> Numbers:
    """Broadcast the values of (label, value) pairs together, and stack them along a new last axis."""
    require_same_index(**{f"{name}[{label!r}]": entry for label, entry in entries})
    arrays = [read_numbers(entry, f"{name}[{label!r}]") for label, entry in entries]
    xp: Any = jnp if is_traced(arrays) else np  # Concrete JAX arrays are stacked without compiling a program.
    return xp.stack(xp.broadcast_arrays(*arrays), axis=-1)


class Labels(NamedTuple):
    """The labels of an argument that has one entry for each statistic, coefficient or class."""

    names: tuple[str, ...]
    is_ordered: bool
    """Whether the entries may also be read by position, which those of a dict may not."""

    @classmethod
    def from_value(cls, value: Any) -> "Labels":
        """Return the labels of a dict, a Series or a data frame's columns."""
        entries = frames.get_named_entries(value) or ()
        return cls(tuple(str(label) for label, _ in entries), not isinstance(value, Mapping))

    def match_names(
        self, names: Sequence[Any], name: str, *, generated_names: bool = False
    ) -> list[int] | None:
        """Return the index of each of `names`, or None to read by position. See `order_by_name`."""
        expected, labels = list(map(str, names)), list(self.names)
        if labels == expected:
            return list(range(len(labels)))
        indices = {label: index for index, label in enumerate(labels)}
        if len(indices) == len(labels) and sorted(labels) == sorted(expected):
            return [indices[label] for label in expected]
        if self.is_ordered and not indices.keys() & set(expected):
            default_labels = list(map(str, range(len(labels))))
            is_permuted = indices.keys() == set(default_labels)
            if labels == default_labels or len(expected) == 1 or (generated_names and not is_permuted):
                return None
        raise ValueError(
            f"The entries of {name} are named {_format_labels(labels)}, but the expected names are "
            f"{_format_labels(expected)}: {_describe_mismatch(labels, expected)}. "
            "Use each expected name once, or pass an array in that order."
        )


def _is_same_label(first: Any, second: Any) -> bool:
    missing = frames.is_missing_value(first), frames.is_missing_value(second)
    return all(missing) if any(missing) else bool(first == second)


def _format_labels(labels: list[str], max_count: int = 12) -> str:
    return "[" + ", ".join([*map(repr, labels[:max_count]), *["..."] * (len(labels) > max_count)]) + "]"


def _describe_mismatch(labels: list[str], expected: list[str]) -> str:
    if unknown := sorted(set(labels) - set(expected)):
        return f"{unknown[0]!r} is unknown"
    if missing := sorted(set(expected) - set(labels)):
        return f"{missing[0]!r} is missing"
    duplicates = (label for label in labels if max(labels.count(label), expected.count(label)) > 1)
    return f"{next(duplicates)!r} is duplicated"

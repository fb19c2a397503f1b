"""Two operands that each read right alone may still not belong together: by their labels, or by their units."""

from typing import Any

from fastnn._core.tables import is_table


def refuse_mismatch(first_name: str, first: Any, name: str, second: Any, broadcasts: bool) -> None:
    if name == "bias" and not broadcasts:
        _refuse_other_unit(first_name, first, second)
    if all(is_table(one) and hasattr(one, "axes") for one in (first, second)):
        _refuse_other_labels(first_name, first, name, second, broadcasts)


def _refuse_other_unit(first_name: str, first: Any, bias: Any) -> None:
    """Of containers that only note one, such as a CCD frame."""
    unit, own = getattr(first, "unit", None), getattr(bias, "unit", None)
    if unit is not None and own is not None and own != unit:
        raise TypeError(
            f"bias is in {own}, but {first_name} in {unit}; pass bias.unit.to({first_name}.unit, np.asanyarray(bias))"
        )


def _refuse_other_labels(first_name: str, first: Any, name: str, second: Any, broadcasts: bool) -> None:
    """Values pair up by position. That is only in doubt if the operands have labels in common."""
    for axis, labels in enumerate(second.axes, first.ndim - second.ndim):
        # A bias lies along an axis that the call names, unless it broadcasts; any other operand along the last ones.
        candidates = first.axes if name in ("bias", "scale") and not broadcasts else first.axes[axis : axis + 1]
        if any(map(labels.equals, candidates)):
            continue
        for other, others in reversed(list(enumerate(first.axes))):
            if len(labels) == len(others) and labels.isin(others).any():
                raise TypeError(
                    f"{name} has labels of {first_name} in other places, but they would be ignored; "
                    f"pass {_aligned(first_name, first, name, second, other, broadcasts)}"
                )


def _aligned(first_name: str, first: Any, name: str, second: Any, axis: int, broadcasts: bool) -> str:
    fill = ", fill_value=False" if name == "where" else ""
    if second.ndim == 2:
        return f"{name}.reindex(index={first_name}.index, columns={first_name}.columns{fill}).to_numpy()"
    as_column = "[:, None]" if broadcasts and axis < first.ndim - 1 else ""
    return f"{name}.reindex({first_name}.axes[{axis}]{fill}).to_numpy(){as_column}"

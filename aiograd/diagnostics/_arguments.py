"""The check that the diagnostics' limits share."""


def check_limit(op: str, name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 0:
        raise ValueError(f"{op}: {name} must be an integer of at least 0, got {value!r}")

"""Numbers and places as they are written in messages."""

from collections.abc import Sequence

from normprobe.record import MODEL, Site


def number(value: float) -> str:
    if 100 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    digits, _, exponent = f"{value:.3g}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits


def times(ratio: float) -> str:
    """A ratio as "12×", or as "1/500 of" when it is small."""
    return f"1/{number(1 / ratio)} of" if 0 < ratio < 0.1 else f"{number(ratio)}×"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listing(items: Sequence[object], most: int = 3) -> str:
    shown = [str(item) for item in items[:most]]
    if len(items) > most:
        shown.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def place(site: Site) -> str:
    if site.kind == "block":
        return f"block {site.block} of {site.stack}"
    return "the model" if site.name == MODEL else site.name

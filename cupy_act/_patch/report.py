"""What `patch` did, for a terminal and for a notebook."""

import dataclasses
import re

KINDS = ("mlp", "experts", "norm", "conv")


def _rows(lines: dict[str, str]) -> list[tuple[int, str, str]]:
    """A count, a name and a text. Modules that differ only in the numbers in their names share a row."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in lines.items():
        groups.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text), []).append(name)
    return [
        (len(names), pattern if len(names) > 1 else names[0] or "(the model)", text)
        for (pattern, text), names in groups.items()
    ]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`fused` maps a module's qualified name to its op, and `skipped` to the reason why it was left."""

    fused: dict[str, str]
    skipped: dict[str, str]

    def __reduce__(self) -> tuple[object, ...]:
        return _patch_report, (self.fused, self.skipped)

    def _sections(self) -> list[tuple[str, list[tuple[int, str, str]]]]:
        sections = [("Fused", self.fused), *([("Left", self.skipped)] if self.skipped else [])]
        return [(f"{verb} {len(lines)} module{'s' * (len(lines) != 1)}", _rows(lines)) for verb, lines in sections]

    def __repr__(self) -> str:
        sections = self._sections()
        width = max((len(name) for _, rows in sections for _, name, _ in rows), default=0)
        lines = []
        for title, rows in sections:
            lines += [title, *(f"{count:5}  {name:{width}}  {text}" for count, name, text in rows)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from html import escape

        left, lines = 'style="text-align: left"', []
        for title, rows in self._sections():
            lines.append(f'<tr><th colspan="3" {left}>{title}</th></tr>')
            lines += [
                f"<tr><td>{count}</td><td {left}><code>{escape(name)}</code></td><td {left}>{escape(text)}</td></tr>"
                for count, name, text in rows
            ]
        return "\n".join(["<table>", *lines, "</table>"])


def _patch_report(fused: dict[str, str], skipped: dict[str, str]) -> Report:
    return Report(fused, skipped)


# Pickles hold its name and arguments, and must outlive any move of this module.
_patch_report.__module__ = __name__.partition(".")[0]

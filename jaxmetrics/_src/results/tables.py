"""A table of text, and the formats that it is written in. No cell is ever read as markup."""

import html
import importlib
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Literal, NamedTuple

_MARKDOWN_ESCAPED = re.compile(r"[\\`*|]|(?<![^\W_])_|_(?![^\W_])")
# These become entities, because not every dialect takes a backslash before them.
_MARKDOWN_ENTITIES = re.compile(r"[>$~]|<(?!\d)|&(?=#?\w+;)|(?<=\])[(\[]")

# tabulate's own escapes leave out "|", ligatures, and a "[" or "*" that begins a row, which LaTeX
# takes for an option of the line break before it.
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
    }
)
_LATEX_SEPARATED = re.compile(r"^(?=[\[*])|(?<=-)(?=-)|(?<=[!?`])(?=`)|(?<=')(?=')")
_MINUS = re.compile(r"(?<!e)-")


class TextColumn(NamedTuple):
    header: str
    cells: Sequence[str]
    numeric: bool = False
    bold: Collection[int] = ()  # The rows whose first number stands out, in the formats that can.

    @property
    def side(self) -> Literal["left", "right"]:
        return "right" if self.numeric else "left"


class Table(NamedTuple):
    columns: Sequence[TextColumn]
    ends_in_total: bool = False  # Its last row sums up the others.

    def text(self) -> str:
        padded = [_padded(column) for column in self.columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))

    def html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            inside = "".join(
                f'<{tag} style="text-align: {column.side}">{html.escape(cell)}</{tag}>'
                for column, cell in zip(self.columns, cells, strict=True)
            )
            return f"<tr>{inside}</tr>"

        head = row("th", [column.header for column in self.columns])
        rows = zip(*(column.cells for column in self.columns), strict=True)
        body = "\n".join(row("td", cells) for cells in rows)
        # The classes keep a notebook from typesetting a name such as $x$.
        return (
            '<table class="tex2jax_ignore mathjax_ignore">\n'
            f"<thead>{head}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"
        )

    def markdown(self) -> str:
        return self._tabulated("pipe", markdown_text, markdown_text, "**{}**")

    def latex(self) -> str:
        table = self._tabulated("latex_raw", latex_text, _latex_number, r"\textbf{{{}}}")
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            table = table.replace(r"\hline", rule, 1)
        lines = table.splitlines()
        return "\n".join([*lines[:-3], *[r"\midrule"] * self.ends_in_total, *lines[-3:]])

    def _tabulated(
        self, style: str, text: Callable[[str], str], number: Callable[[str], str], bold: str
    ) -> str:
        cells = [list(map(number if c.numeric else text, c.cells)) for c in self.columns]
        for column, own in zip(self.columns, cells, strict=True):
            for row in column.bold:
                first, *rest = own[row].partition(" ")
                own[row] = bold.format(first) + "".join(rest)
        return import_for_tables("tabulate").tabulate(
            list(zip(*cells, strict=True)),
            headers=[text(column.header) for column in self.columns],
            tablefmt=style,
            colalign=[column.side for column in self.columns],
            disable_numparse=True,
        )


def import_for_tables(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This export needs {module}. Install jaxmetrics[tables].") from error


def one_line(name: object) -> str:
    """A name with its line breaks and other control characters spelled out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda m: repr(m[0])[1:-1], str(name))


def _padded(column: TextColumn) -> list[str]:
    cells = [column.header, *column.cells]
    width = max(map(_width, cells))
    gaps = [" " * (width - _width(cell)) for cell in cells]
    return [g + cell if column.numeric else cell + g for cell, g in zip(cells, gaps, strict=True)]


def _width(text: str) -> int:
    """How many cells of a terminal the text fills."""
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def markdown_text(text: str) -> str:
    text = _MARKDOWN_ENTITIES.sub(lambda match: f"&#{ord(match[0])};", text)
    return _MARKDOWN_ESCAPED.sub(r"\\\g<0>", text)


def latex_text(text: str) -> str:
    return _LATEX_SEPARATED.sub("{}", text.translate(_LATEX_ESCAPES))


def _latex_number(text: str) -> str:
    return _MINUS.sub("$-$", text.translate(_LATEX_ESCAPES))

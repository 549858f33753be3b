"""A table of text, and the formats that it is written in. No cell is ever read as markup."""

import html
import importlib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from types import ModuleType
from typing import Literal, NamedTuple

DASH, TIMES = "\N{EN DASH}", "\N{MULTIPLICATION SIGN}"  # The first stands for an empty cell.

_MOST_LISTED = 10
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
        "±": r"$\pm$",
        TIMES: r"$\times$",
    }
)
_LATEX_SEPARATED = re.compile(r"^(?=[\[*])|(?<=-)(?=-)|(?<=[!?`])(?=`)|(?<=')(?=')")
_MINUS = re.compile(r"(?<!e)-")

_LATEX_MARKS = r"\textbf{{{}}}", r"\underline{{{}}}"

# A table that is still too wide shrinks to the line, where the document has loaded graphicx.
_LATEX_FITTED = r"""{\small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}%
\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%
TABULAR}\par}"""
# In a fitted table: the letters in a line of a row's name, and of a heading over narrow cells.
_NAME_WIDTH, _LEAST_HEADING_WIDTH = 24, 9
_MOST_INTERVALS_ACROSS = 3  # More go under their estimates.


class TextColumn(NamedTuple):
    header: str
    cells: Sequence[str]
    numeric: bool = False  # It is set to the right.
    bold: Collection[int] = ()  # The rows whose first number stands out, in the formats that can.
    underlined: Collection[int] = ()  # Likewise.
    of_scores: bool = False  # Each cell is an estimate, and after a space its uncertainty.

    @property
    def side(self) -> Literal["left", "right"]:
        return "right" if self.numeric else "left"


class Table(NamedTuple):
    columns: Sequence[TextColumn]
    ends_in_total: bool = False  # Its last row sums up the others.
    notes: Sequence[str] = ()  # Sentences that go under it.

    @property
    def width(self) -> int:
        """In a terminal."""
        return sum(2 + max(map(_width, [x.header, *x.cells])) for x in self.columns) - 2

    def text(self) -> str:
        padded = [_padded(column) for column in self.columns]
        rows = "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
        return "\n\n".join([rows, *self.notes])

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
        ) + "".join(f"\n{html_paragraph(note)}" for note in self.notes)

    def markdown(self) -> str:
        cells = self._marked(markdown_text, markdown_text, "**{}**", "<u>{}</u>")
        headers = [markdown_text(column.header) for column in self.columns]
        table = self._tabulated("pipe", headers, list(zip(*cells, strict=True)))
        return "\n\n".join([table, *map(markdown_text, self.notes)])

    def latex(self) -> str:
        cells = self._marked(latex_text, _latex_number, *_LATEX_MARKS)
        headers = [latex_text(column.header) for column in self.columns]
        table = self._booktabs(headers, list(zip(*cells, strict=True)))
        return "\n\n".join([table, *map(latex_text, self.notes)])

    def fitted_latex(self) -> str:
        """As narrow as stays legible: long names wrap, and uncertainties are in small type."""
        cells = self._marked(_latex_name, _latex_number, *_LATEX_MARKS)
        with_intervals = sum(any("[" in x for x in c.cells) for c in self.columns if c.of_scores)
        is_stacked = with_intervals > _MOST_INTERVALS_ACROSS
        headers = []
        for column, written in zip(self.columns, cells, strict=True):
            width = 0 if is_stacked else max(map(len, column.cells))
            lines = wrapped(column.header, max(width, _LEAST_HEADING_WIDTH))
            headers.append(_latex_lines(map(latex_text, lines), "b", column.side[0]))
            if column.of_scores:
                written[:] = (_latex_score(cell, is_stacked) for cell in written)
        rows = list(zip(*cells, strict=True))
        table = _LATEX_FITTED.replace("TABULAR", self._booktabs(headers, rows))
        return "\n\n".join([table, *map(latex_note, self.notes)])

    def _marked(
        self, text: Callable[[str], str], number: Callable[[str], str], bold: str, underlined: str
    ) -> list[list[str]]:
        """Each column's cells in one format."""
        cells = [list(map(number if c.numeric else text, c.cells)) for c in self.columns]
        for column, written in zip(self.columns, cells, strict=True):
            for rows, mark in ((column.bold, bold), (column.underlined, underlined)):
                for row in rows:
                    first, *rest = written[row].partition(" ")
                    written[row] = mark.format(first) + "".join(rest)
        return cells

    def _booktabs(self, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
        table = self._tabulated("latex_raw", headers, rows)
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            table = table.replace(r"\hline", rule, 1)
        lines = table.splitlines()
        if self.ends_in_total:
            lines.insert(-3, r"\midrule")  # Above the last row, the bottom rule and the end.
        return "\n".join(lines)

    def _tabulated(self, style: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
        return import_for_tables("tabulate").tabulate(
            rows,
            headers=headers,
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


def listed(
    names: Sequence[object], spelled: Callable[[object], str] = one_line, separator: str = ", "
) -> str:
    """For a sentence, which names no more than a reader would take in."""
    more = len(names) - _MOST_LISTED
    first = separator.join(map(spelled, names[:_MOST_LISTED]))
    return f"{first} and {more:,} more" if more > 0 else first


def wrapped(name: str, width: int) -> list[str]:
    """In lines that end at a space or after `-`, `_` or `/`. A longer word stays whole."""
    lines = [""]
    for word in re.findall(r".*?[ _/-]+|.+", name):
        if lines[-1].strip(" _/-") and len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [line.rstrip() for line in lines]


def _padded(column: TextColumn) -> list[str]:
    cells = [column.header, *column.cells]
    width = max(map(_width, cells))
    gaps = [" " * (width - _width(cell)) for cell in cells]
    return [g + cell if column.numeric else cell + g for cell, g in zip(cells, gaps, strict=True)]


def _width(text: str) -> int:
    """How many cells of a terminal the text fills."""
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def html_paragraph(text: str) -> str:
    return f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</p>'


def markdown_text(text: str) -> str:
    text = _MARKDOWN_ENTITIES.sub(lambda match: f"&#{ord(match[0])};", text)
    return _MARKDOWN_ESCAPED.sub(r"\\\g<0>", text)


def latex_text(text: str) -> str:
    return _LATEX_SEPARATED.sub("{}", text.translate(_LATEX_ESCAPES))


def latex_note(text: str) -> str:
    return rf"{{\smallskip\footnotesize\noindent {latex_text(text)}\par}}"


def _latex_number(text: str) -> str:
    return _MINUS.sub("$-$", text.translate(_LATEX_ESCAPES)).replace(DASH, "--")


def _latex_name(name: str) -> str:
    first, *later = map(latex_text, wrapped(name, _NAME_WIDTH))
    return _latex_lines([first, *(rf"\enspace {line}" for line in later)], "t", "l")


def _latex_score(cell: str, is_stacked: bool) -> str:
    estimate, _, uncertainty = cell.partition(" ")
    if not uncertainty:
        return estimate
    small = r"{\scriptsize\," + uncertainty.replace(r"$\pm$ ", r"$\pm$") + "}"
    return _latex_lines([estimate, small], "t", "r") if is_stacked else estimate + small


def _latex_lines(lines: Iterable[str], level: str, side: str) -> str:
    """One cell of several lines, whose top or bottom one is `level` with its row."""
    first, *later = lines
    if not later:
        return first
    joined = r"\\[-1pt]".join([first, *later])
    return rf"\begin{{tabular}}[{level}]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}"

"""Convert a LaTeX table to delimited text."""

import re

_LATEX_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_LATEX_OPTIONAL_ARGUMENT = r"(?:\[[^\]\n]*\])?"
_LATEX_TABLE_PATTERN = re.compile(
    r"\\begin\{(?:tabular|longtable|(?:split)?deluxetable)|\\startdata|&.*\\\\\s*$", re.MULTILINE
)
_LATEX_COMMENT_PATTERN = re.compile(r"(?<!\\)%.*")
_LATEX_ROW_END_PATTERN = re.compile(
    rf"\\\\\*?{_LATEX_OPTIONAL_ARGUMENT}|\\(?:tablehead|startdata|enddata|cr|nl|tabularnewline)\b"
    rf"|\\(?:begin|end)\{{\w+\*?\}}{_LATEX_OPTIONAL_ARGUMENT}(?:{_LATEX_GROUP})*"
)
_LATEX_SEPARATOR_PATTERN = re.compile(r"(?<!\\)&")
_LATEX_MULTICOLUMN_PATTERN = re.compile(
    rf"\\multicolumn\{{(\d{{1,3}})\}}{_LATEX_GROUP}({_LATEX_GROUP})"
)
_LATEX_MARKUP_PATTERN = re.compile(
    r"\\(?:tablenotemark|tablefootmark|footnote|tnote|label|[hv]?phantom|[hv]space|cline|noalign"
    rf"|cmidrule(?:\(\w*\))?|cutinhead|sidehead|(?:table)?caption){_LATEX_GROUP}"
    r"|\\(?:hline|tableline|(?:top|mid|bottom)rule|end(?:first)?head|end(?:last)?foot|ph[nsdm]"
    r"|(?:no)?colhead|text\w*|math\w+|ensuremath|mbox|emph|rm|bf|it|nodata|[lc]?dots)(?![a-zA-Z])"
    r"|\^\{?(?:\\rm\s*)?[a-z*](?![a-zA-Z])"  # a footnote's mark
)
_LATEX_SYMBOLS = {r"\pm": "±", r"\times": "x", "~": " ", r"\,": " ", r"\ ": " ", r"\;": " "}


def is_latex(text: str) -> bool:
    uncommented = re.sub(r"(?m)^\s*#.*", "", text[:20_000])
    return "\\" in uncommented and bool(_LATEX_TABLE_PATTERN.search(uncommented))


def _strip_latex_markup(cell: str) -> str:
    cell = _LATEX_MARKUP_PATTERN.sub("", cell)
    for command, symbol in _LATEX_SYMBOLS.items():
        cell = cell.replace(command, symbol)
    cell = " ".join(re.sub(r'[${}\\"]', "", cell).split())
    return re.sub(r"^--(?=\d)", "-", cell)


def convert_latex_to_tsv(text: str) -> str:
    """Return a LaTeX table as tab-separated text, with each row on its original line number."""
    text = _LATEX_COMMENT_PATTERN.sub("", text)
    text = _LATEX_MULTICOLUMN_PATTERN.sub(lambda match: match[2] + "&" * (int(match[1]) - 1), text)
    text = _LATEX_ROW_END_PATTERN.sub(lambda match: "\0" + "\n" * match[0].count("\n"), text)
    lines: list[str] = []
    line_offset = 0
    for row in text.split("\0"):
        cells = _LATEX_SEPARATOR_PATTERN.split(row)
        if len(cells) > 1:
            lines += [""] * (line_offset + cells[0].count("\n") - len(lines))
            lines.append("\t".join(map(_strip_latex_markup, cells)))
        line_offset += row.count("\n")
    return "\n".join(lines)

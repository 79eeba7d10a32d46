"""The manual's pages, parsed as Markdown."""

from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def parse(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def table_rows(text):
    """Each row below a table's header, as the heading above it and the text of its cells."""
    rows, heading = [], ""
    for token, following in pairwise(parse(text)):
        if token.type == "heading_open":
            heading = following.content
        elif token.type == "tr_open" and following.type == "td_open":
            rows.append((heading, []))
        elif token.type == "td_open":
            rows[-1][1].append(following.content)
    return rows

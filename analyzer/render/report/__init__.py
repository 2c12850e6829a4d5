"""A report as one offline HTML file.

Python decides what the page says, as a list of blocks in JSON. The script turns blocks into elements and sets trace
text only through `textContent`, so no text is ever read as markup.
"""

from analyzer.render.report.page import MOST_BYTES, to_html

__all__ = ["MOST_BYTES", "to_html"]

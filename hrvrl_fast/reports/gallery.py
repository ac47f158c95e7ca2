"""A paginated report with one card for each photograph, whose load time does not grow with their number.

`report.html` embeds its images, so it can be shared alone. Later pages, and the index of all photographs, are in
`pages/`.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from hrvrl_fast.reports.page import encode_data_url, write_page
from hrvrl_fast.tables.records import Record

REPORT_FILE, SCORES_FILE = "report.html", "scores.json"
PAGE_PREFIX = "pages/photographs-"
PAGE_PATTERN = f"{PAGE_PREFIX}*.html"
FIRST_PAGE_SIZE, PAGE_SIZE = 20, 100


def write_gallery[R: Record](
    directory: Path,
    template: str,
    records: Iterable[R],
    count: int,
    format_caption: Callable[[R], str],
    image_directory: Path,
    **values: Any,
) -> None:
    """Render `count` `records` to `directory` with `template`, which extends `gallery.html` and receives `values`.

    The records' montages are read from `image_directory`, to which the pages must then be moved.
    """
    later_page_count = len(range(FIRST_PAGE_SIZE, count, PAGE_SIZE))
    pages = [REPORT_FILE, *(f"{PAGE_PREFIX}{number + 2}.html" for number in range(later_page_count))]
    values |= {"pages": pages, "contents": f"{PAGE_PREFIX}all.html", "count": count, "format_caption": format_caption}
    values["embed_image"] = lambda name: encode_data_url((image_directory / name).read_bytes(), "image/jpeg")
    numbered_records, entries = enumerate(records, 1), []
    for page, name in enumerate(pages):
        cards = dict(islice(numbered_records, PAGE_SIZE if page else FIRST_PAGE_SIZE))
        entries += [(f"{name}#{number}", record.name, format_caption(record)) for number, record in cards.items()]
        write_page(directory / name, template, page=page, root="../" if page else "", cards=cards, **values)
    if later_page_count:
        write_page(directory / values["contents"], "contents.html", entries=entries)

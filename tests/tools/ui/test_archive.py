from tests.support import pairs
from tfexport.tools.diff import markup
from tfexport.tools.diff.report import DiffReport
from tfexport.tools.ui import archive
from tfexport.tools.ui.diff_results import Pages

ROWS = ["你好 café 🤦", "", pairs.HOSTILE, "a", "b", "The return value"]


def read(sides):
    pages = Pages(DiffReport(*sides, show=1), archive.Archive())
    assert list(pages.report.reading(ROWS, pages.archive.add)) == [len(ROWS)]
    return pages


def test_every_text_comes_back_as_it_was_compared(sides):
    pages, whole = read(sides), pairs.report(*sides, ROWS)
    for row in whole.shown:
        for view in markup.text_view, markup.token_view:
            assert view(whole, pages.archive.get(row.number)) == view(whole, row)


def test_when_it_is_full_the_texts_that_disagree_most_can_still_be_shown(sides, monkeypatch):
    monkeypatch.setattr(archive, "_MOST_BYTES", 1)
    pages = read(sides)
    assert pages.archive.size == 1
    assert [pages.turn_to(number).number for number in (0, 5, 6)] == [1, 1, 6]

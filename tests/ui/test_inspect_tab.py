import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import browser, commands, seeded
from tests.ui.test_browser import press, watched
from tfexport.errors import InputError
from tfexport.tools.ui import app
from tfexport.tools.ui.access import Settings

pytestmark = pytest.mark.slow

MODEL = seeded.recorded()["bert_pairs"]
HOSTILE = "<img src=x onerror=alert(1)>\"'"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(seeded.write_folder(tmp_path_factory.mktemp("encoder"), MODEL))


def test_the_tab(folder):
    cases = [MODEL["texts"][i] for i in (0, 1, 3)]
    vectors = np.array([case["embedding"] for case in cases])
    wanted = np.linalg.norm(vectors[1:] - vectors[0], axis=1)
    (port,) = commands.free_ports(1)
    with app.running(Settings("127.0.0.1"), port) as url, browser.chromium() as chromium:
        page, faults = watched(chromium, url)
        page.get_by_role("tab", name="Inspect").click()
        press(page, "Inspect words")
        expect(page.get_by_role("alert")).to_contain_text("Name a model")

        page.get_by_label("Model", exact=True).fill(folder)
        words = page.get_by_label("Words, one a line")
        words.fill("\n".join([*(case["text"] for case in cases), "", HOSTILE, "🤦"]))
        press(page, "Inspect words")
        rows = page.get_by_role("table", name="Distance between words").get_by_role("row")
        expect(rows).to_have_count(6)
        cells = rows.nth(1).locator("td").all()[1:3]
        assert [cell.inner_text() for cell in cells] == [f"{value:.2f}" for value in wanted]
        heats = [
            cell.evaluate("c => parseFloat(c.style.getPropertyValue('--heat'))") for cell in cells
        ]
        assert np.argmax(heats) == wanted.argmin() != np.argmin(heats)
        assert len({c.evaluate("c => getComputedStyle(c).backgroundColor") for c in cells}) == 2
        found = page.locator(".tfx-entries").first
        expect(found).to_contain_text(HOSTILE)
        expect(found).to_contain_text("maps to the unknown token")

        words.fill("\n".join(map(str, range(101))))
        press(page, "Inspect words")
        expect(page.get_by_role("alert")).to_contain_text("takes 100 words")
        assert faults == []


def test_a_visitor_inspects_only_the_model_on_offer(folder):
    visitor = Settings("0.0.0.0", encoder=folder).access({"host": "localhost"})
    assert visitor.inspector(folder, None).name == folder
    for name in (f"{folder}/.", "org/model", "bert_base_en", "http://127.0.0.1:1/m"):
        with pytest.raises(InputError, match="only the model in its --encoder"):
            visitor.inspector(name, None)

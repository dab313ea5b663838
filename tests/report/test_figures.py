import io

import matplotlib.pyplot as plt
import pytest
from matplotlib.text import Text

import evenhand as eh


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def list_texts(figure):
    return [" ".join(text.get_text().split()) for text in figure.findobj(Text)]


@pytest.mark.parametrize("kind", ["explained", "pay", "impact", "sensitivity", "tiny"])
def test_figure_matches_report_and_fits_page(get_result, kind):
    figure = get_result(kind).plot()
    figure.draw_without_rendering()
    titles = [text.get_text() for text in figure.texts if text.get_weight() == "bold"]
    html = get_result(kind)._repr_html_().replace("&#39;", "'")
    assert any(f"<figcaption>{title}<" in html for title in titles)
    for text in figure.texts:
        box = text.get_window_extent()
        assert figure.bbox.x0 <= box.x0 <= box.x1 <= figure.bbox.x1, text


def test_mark_positions_match_estimates(get_result):
    result = get_result("outcome")
    [axes] = result.plot("gaps").axes
    positions = [tuple(line.get_xdata()) for line in axes.lines]
    for row in result.rows:
        if row.metric in ("raw_gap", "explained_gap", "adjusted_gap"):
            assert (row.estimate,) in positions
            assert (row.low, row.high) in positions


def test_unknown_section_error_lists_choices(get_result):
    with pytest.raises(eh.InputError, match="Choose from: gaps, robustness, split"):
        get_result("outcome").plot("gap")


@pytest.mark.parametrize(
    ("kind", "section"), [("markup labels", "overlap"), ("markup impact", "intersections")]
)
def test_labels_are_not_formulas(get_result, kind, section):
    figure = get_result(kind).plot(section)
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    assert any("$x^$" in text for text in list_texts(figure))

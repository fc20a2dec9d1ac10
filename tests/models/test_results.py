"""The parts of a run's folder that need no run."""

import csv
import io
from xml.etree import ElementTree

import numpy as np
import pytest

from pserver.models.history import History
from pserver.models.plot import Chart, draw
from pserver.models.spreadsheet import csv_pieces


def test_the_curve_stays_short_and_keeps_each_span_s_mean():
    history, losses = History(), np.random.default_rng(0).random(1001)
    for step, loss in enumerate(losses, 1):
        history.add_step(1, step, 3 * loss, 3)
        history = History.from_bytes(history.to_bytes()) if step % 97 == 0 else history
    expected = [(min(i + 8, 1001), pytest.approx(losses[i : i + 8].mean())) for i in range(0, 1001, 8)]
    assert history.curve(1001) == expected
    assert (history.loss(1), history.loss(2)) == (pytest.approx(losses.mean()), None)


@pytest.mark.parametrize(
    "points", [[], [(1, 0.5)], [(1, 2), (2, 2)], [(1, np.inf), (10**7, -3), (10**8, 1e30)]]
)
def test_any_points_are_drawn_inside_the_picture(points):
    picture = ElementTree.fromstring(draw([Chart("<a & b>", "step", points)]))
    assert picture.find(".//{*}text").text == "<a & b>"
    places = [p.split(",") for line in picture.findall(".//{*}polyline") for p in line.get("points").split()]
    assert bool(places) == bool(points)
    assert all(0 < float(x) < 640 and 0 < float(y) < 280 for x, y in places)


def test_text_in_a_csv_is_guarded_where_it_must_be_and_can_be_had_back():
    plain = ["NA", "Mayor", "_hypernym", "Zoë", "東京", 'a "b"', "a,b;=c", "a\tb", "a\nb", "a\rb"]
    risky = [
        "=A1",
        "+1",
        "-a",
        "@a",
        "\t=A1",
        " 7",
        "007",
        "1e5",
        "1-2",
        "$5",
        "#N/A",
        "'a",
        "False",
        "Sept 2",
        "\uff1dA1",
    ]
    text = b"".join(csv_pieces(["name", "n"], [[name, -1.5] for name in plain + risky])).decode()
    found = list(csv.reader(io.StringIO(text, newline="")))[1:]
    assert found == [[name, "-1.5"] for name in plain + [f"'{name}" for name in risky]]

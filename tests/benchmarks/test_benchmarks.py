"""The benchmarks' own honesty. Nothing here asserts a timing, and no peer is needed."""

import re
from xml.etree import ElementTree

import pytest

from tests.benchmarks import scenarios
from tests.benchmarks.bench import Bench
from tests.benchmarks.contenders import ORDERED, OURS
from tests.benchmarks.main import PAGE, README
from tests.benchmarks.report import Section, our_version
from tests.benchmarks.results import Figures, Table, Target

pytestmark = [pytest.mark.once, pytest.mark.slow]


def test_every_scenario_states_its_method():
    for name, scenario in scenarios.discover().items():
        assert "\n\n" in scenario.__doc__.strip(), name
        assert callable(scenario.run), name


def test_a_drain_fails_if_one_message_stands_in_for_another():
    cheat = OURS.but("cheating", queues=OURS.queues.replace('["number"]', '["number"] or 1'))
    with Bench() as bench:
        with bench.trial(OURS, "sqlite") as trial:
            assert trial.drain(20) > 0
        with (
            bench.trial(cheat, "sqlite") as trial,
            pytest.raises(AssertionError, match="20 messages led to 20 runs, and 1 never ran"),
        ):
            trial.drain(20)


def test_a_drain_of_groups_fails_if_one_runs_out_of_order():
    honest = ORDERED.but("two groups", groups=2)
    swapped = honest.queues.replace('["number"]', '["number"] ^ 2')
    with Bench() as bench:
        with bench.trial(honest, "sqlite") as trial:
            assert trial.drain(20) > 0
        with (
            bench.trial(honest.but("cheating", queues=swapped), "sqlite") as trial,
            pytest.raises(AssertionError, match=r"Message (0 ran after 2|1 ran after 3)"),
        ):
            trial.drain(20)


def section(name, *rates):
    figures = [Figures("Drain", "messages/s", {"a <b>": each}) for each in rates]
    results = [*figures, Target("Rate", figures[0]["a <b>"], at_least=2000)]
    return Section(name, "Title.\n\nMethod.", results, "command", {})


def test_a_report_has_the_method_the_range_and_the_targets():
    report = section("drain", [1234, 900, 56789]).markdown()
    assert "Method." in report
    assert "| a <b> | 1,230 (900 to 56,800) |" in report
    assert "| Rate | 1,230 | 2,000 or more | **missed** |" in report
    assert "| Rate | 2,500 | 2,000 or more | met |" in section("drain", [2500]).markdown()


def test_a_new_run_replaces_only_its_own_table_of_the_page(tmp_path):
    page, charts = tmp_path / PAGE.name, tmp_path / PAGE.stem
    page.write_text(PAGE.read_text())
    charts.mkdir()

    assert section("drain", [11.11]).write_into(page)
    assert section("drain", [1234, 900, 56789]).write_into(page)
    assert section("lateness", [1, 2, 3], [4, 5, 6]).write_into(page)
    assert not section("metrics", [7]).write_into(page)

    text, rewritten = page.read_text(), re.compile(r"<!-- (drain|lateness) -->.*?<!-- end", re.S)
    assert rewritten.sub("", text) == rewritten.sub("", PAGE.read_text())
    assert re.findall(r"\| a <b> \| (.+) \|", text) == ["1,230 (900 to 56,800)", "2 | 5"]
    assert f"django-delayqueue {our_version()}, Python" in text
    [chart] = charts.iterdir()
    assert "a <b>" in ElementTree.parse(chart).getroot().itertext()


@pytest.mark.parametrize(("name", "original"), [("cliffs", PAGE), ("headline", README)])
def test_a_table_that_a_scenario_lays_out_replaces_the_marked_one(tmp_path, name, original):
    page, laid_out = tmp_path / original.name, Table(["Work", "SQLite"], [["Plain", "1 → 2"]])
    page.write_text(original.read_text())

    assert Section(name, "Title.\n\nMethod.", [laid_out], "command", {}).write_into(page)

    rows = "| Work | SQLite |\n| --- | ---: |\n| Plain | 1 → 2 |"
    assert f"<!-- {name} -->\n{rows}\n\n`command` on " in page.read_text()

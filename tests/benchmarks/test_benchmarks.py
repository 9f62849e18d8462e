"""The benchmarks' own honesty. Nothing here asserts a timing, and no peer is needed."""

from xml.etree import ElementTree

import pytest

from tests.benchmarks import scenarios
from tests.benchmarks.bench import Bench
from tests.benchmarks.contenders import ORDERED, OURS
from tests.benchmarks.report import Section
from tests.benchmarks.results import Figures, Target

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


def test_a_new_run_replaces_its_own_section_of_the_page(tmp_path):
    page = tmp_path / "benchmarks.md"

    def write(name, rates):
        figures = Figures("Drain", "messages/s", {"a <b>": rates})
        results = [figures, Target("Rate", figures["a <b>"], at_least=2000)]
        Section(name, "Title.\n\nMethod.", results, "command", {}).write_into(page)

    write("drain", [11.11])
    page.write_text(page.read_text() + "\nProse.\n")
    write("drain_databases", [2500])
    write("drain", [1234, 900, 56789])

    drain, peers = page.read_text().split("Prose.")
    assert "11.1" not in drain
    assert "| a <b> | 1,230 (900 to 56,800) |" in drain
    assert "| Rate | 1,230 | 2,000 or more | **missed** |" in drain
    assert "| Rate | 2,500 | 2,000 or more | met |" in peers
    assert "a <b>" in ElementTree.parse(tmp_path / "benchmarks" / "drain.svg").getroot().itertext()

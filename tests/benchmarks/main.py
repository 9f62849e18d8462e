"""Measure django-delayqueue beside its peers, on throwaway servers with default settings."""

import argparse
import sys
import time
import traceback

from tests.benchmarks import report, scenarios
from tests.benchmarks.bench import TITLES, Bench
from tests.support import tools
from tests.support.environments import EXTRAS, Environment
from tests.support.processes import unwind_on_signals

PAGE, README = tools.ROOT / "docs" / "benchmarks.md", tools.ROOT / "README.md"


def parse_arguments(known):
    titles = [f"  {name:<18}{module.__doc__.splitlines()[0]}" for name, module in known.items()]
    parser = argparse.ArgumentParser(
        prog="tests/benchmarks/run",
        description=__doc__,
        epilog="\n".join(["scenarios:", *titles]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="scenario", help="default: all")
    add("--scale", type=float, default=1, help="multiply every size and duration by this")
    add("--rounds", type=int, help="turns that each contender takes; default: 3 for most")
    add("--only", default="", metavar="PATTERN", help="cliffs: these rows, on every database")
    add("--databases", nargs="+", choices=TITLES, default=list(TITLES), help="cliffs: just these")
    add("--alone", action="store_true", help="cliffs: leave out the last release")
    add("--docs", action="store_true", help="also update the marked tables of the docs")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no scenario {', '.join(unknown)}: choose from {', '.join(known)}")
    if not options.scale > 0 or (options.rounds is not None and options.rounds < 1):
        parser.error("--scale and --rounds must be above zero")
    if options.docs and (options.only or options.alone or options.databases != list(TITLES)):
        parser.error("--docs would replace a whole table with a part of it")
    return options


def measure(name, scenario, options):
    for extra in getattr(scenario, "EXTRAS", []):
        Environment("benchmarks").install(EXTRAS[extra])
    command = f"tests/benchmarks/run {name}"
    command += f" --scale {options.scale:g}" if options.scale != 1 else ""
    command += f" --rounds {options.rounds}" if options.rounds else ""
    chosen = options.only, options.databases, options.alone
    with Bench(options.scale, options.rounds, *chosen) as bench:
        results = list(scenario.run(bench))
        return report.Section(name, scenario.__doc__, results, command, bench.versions)


def main():
    known = scenarios.discover()
    options = parse_arguments(known)
    broken = []
    for name in options.names or known:
        print(f"{name}:", file=sys.stderr)
        start = time.monotonic()
        try:
            section = measure(name, known[name], options)
        except Exception:  # The other scenarios are still worth their time.
            traceback.print_exc()
            broken.append(name)
            continue
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        print(f"\n{section.markdown()}\n", flush=True)
        if options.docs and not (section.write_into(PAGE) or section.write_into(README)):
            print(f"{PAGE.name} has no table of {name}: copy what it cites.", file=sys.stderr)
    return f"Could not measure {', '.join(broken)}." if broken else 0


if __name__ == "__main__":
    unwind_on_signals()
    sys.exit(main())

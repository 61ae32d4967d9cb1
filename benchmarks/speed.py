"""Time whole runs of rillet and the peers that read each case's format, interleaved in one process."""

import sys
from collections.abc import Sequence
from functools import partial

from benchmarks import report
from benchmarks.cases import Case, find_cases
from benchmarks.contest import hold_contest, print_contests
from benchmarks.peers import INSTALL, PEERS, Runner
from benchmarks.rounds import ROUNDS


def rillet_runner(case: Case, threads: int, precision: str = "f32") -> Runner:
    program, feeds = case.load().compile(threads=threads, precision=precision), case.feeds
    return Runner(lambda: program.run(feeds))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = report.command_line(__doc__)
    parser.add_argument("--rounds", type=report.positive, default=ROUNDS, help=f"(default: {ROUNDS})")
    parser.add_argument("--peer", action="append", choices=PEERS, help="compare with this one alone; repeatable")
    options = parser.parse_args(arguments)
    cases = find_cases(options.folders)
    formats = {case.format for case in cases}
    peers = {name: PEERS[name] for name in options.peer or PEERS if PEERS[name].format in formats}
    for name in [name for name, peer in peers.items() if not peer.is_installed]:
        if options.peer or not peers.pop(name).is_optional:
            parser.error(f"{name} is not installed. Choose others with --peer, or run: {INSTALL}")
        report.note(f"{name} is left out, because it is not installed. See benchmarks/peers.txt.")

    contests = []
    for case in cases:
        report.note(case.name)
        engines = {"rillet": rillet_runner} | {name: x.set_up for name, x in peers.items() if x.format == case.format}
        entrants = {name: partial(set_up, case, options.threads) for name, set_up in engines.items()}
        contests.append(hold_contest(case, entrants, options.rounds, case.mismatch))
    print_contests(contests)
    method = f"Microseconds, medians of {options.rounds} interleaved rounds."
    report.print_conditions(method, options.threads, [peer.package for peer in peers.values()])
    return int(any(contest.rillet_failed for contest in contests))


if __name__ == "__main__":
    sys.exit(main())

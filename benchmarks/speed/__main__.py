"""Times `predict` against its peers and the floor. It needs an idle machine, and it resumes."""

import functools
import json
import subprocess
from pathlib import Path

import jax

from benchmarks.common import Run, hardware, parser
from benchmarks.speed import contest, convolutions, first_answer, one_row, request_sizes
from benchmarks.speed.cells import PEER, Tables
from benchmarks.speed.parts import Kept, Part, run_parts
from benchmarks.speed.workloads import QUICK, WORKLOADS

_PARTS = (*WORKLOADS, "convolutions", "first-answer", "one-row", "requests", "real-size")
_LIST_VERSIONS = (
    "import json; from importlib import metadata; "
    "print(json.dumps({d.name.lower().replace('_', '-'): d.version "
    "for d in metadata.distributions()}))"
)


def _peer_versions(python: Path) -> dict[str, str]:
    """Of the packages that matter, those that the peer's environment has."""
    try:
        found = json.loads(subprocess.check_output([python, "-c", _LIST_VERSIONS]))
    except (OSError, subprocess.CalledProcessError):
        found = {}
    if PEER not in found:
        raise SystemExit(f"--peer {python} is no Python with {PEER}. See benchmarks/README.md.")
    return {name: found[name] for name in ("torch", PEER, "jax", "flax") if name in found}


def _real_size(run: Run, python: Path, rounds: int) -> Tables:
    path = run.work / "real_size_tables.json"
    command = [str(python), "-m", "benchmarks.speed.real_size", str(path)]
    command += ["--rounds", str(rounds)]
    command += ["--quick"] if run.quick else []
    subprocess.run(command, check=True)
    return json.loads(path.read_bytes())


def _parts(run: Run, peer: Path | None, rounds: int) -> dict[str, Part]:
    """All but `real-size`, which not every environment can run."""
    workloads = QUICK if run.quick else WORKLOADS
    parts = {
        name: Part(contest.TABLES, functools.partial(contest.measure, run, workload, peer, rounds))
        for name, workload in workloads.items()
    }
    profile = functools.partial(convolutions.measure, workloads["resnet20-bulk"], rounds)
    lone = functools.partial(one_row.measure, WORKLOADS["mlp-row"], 3 if run.quick else 1000)
    return parts | {
        "one-row": Part(("one_row",), lambda: {"one_row": lone()}),
        "convolutions": Part(convolutions.TABLES, profile),
        "first-answer": Part(
            ("first_answer",), lambda: {"first_answer": first_answer.measure(run.quick)}
        ),
        "requests": Part(("requests",), lambda: {"requests": request_sizes.measure(run.quick)}),
    }


def main() -> None:
    options = parser(__doc__, data=False)
    options.add_argument("--peer", type=Path, help=f"the Python of an environment with {PEER}")
    options.add_argument("--rounds", type=int, default=5, help="each figure is the median of these")
    options.add_argument("--parts", nargs="+", choices=_PARTS, help="by default, all")
    options.add_argument("--again", action="store_true", help="measure finished parts anew")
    args = options.parse_args()
    if args.rounds < 1:
        options.error("--rounds must be at least 1.")

    run = Run("speed", args)
    parts = _parts(run, args.peer, args.rounds)
    versions = _peer_versions(args.peer) if args.peer else None
    if versions and {"jax", "flax"} <= versions.keys():
        measure = functools.partial(_real_size, run, args.peer, args.rounds)
        parts["real-size"] = Part(("real_size", "real_size_ratios"), measure)
    elif "real-size" in (args.parts or _PARTS):
        print("Leaving out real-size, which needs a --peer that has this library installed too.")
    chosen = args.parts or list(parts)
    if not set(chosen) <= parts.keys():
        options.error(f"With these options, --parts can name {', '.join(parts)}.")

    settings = {"peer": versions, "rounds": args.rounds, "devices": jax.device_count(), "seed": 0}
    kept = Kept(run, settings | {"hardware": hardware(), "jax": jax.__version__})
    if args.again:
        for name in chosen:
            kept.forget(name)
    if run_parts(run, parts, chosen, kept):
        run.record(**settings)


if __name__ == "__main__":
    main()

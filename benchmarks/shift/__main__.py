"""Detecting a shift, flagging odd rows and adapting, beside their peers. Run it again to resume.

Steps that call `mcbn.shift` are kept in a folder `library` under --work, and the others in `peers`.
"""

from dataclasses import asdict

from benchmarks.common import Run, parser, version
from benchmarks.shift import adaptation, cifar, detection, rows, sensor, watching

IMAGE_PARTS = {"detection": detection.report, "rows": rows.report, "adaptation": adaptation.report}
DEFAULT_PARTS = [*IMAGE_PARTS, "watching", "sensor"]


def main() -> None:
    options = parser(__doc__)
    options.add_argument(
        "--parts",
        nargs="+",
        choices=[*DEFAULT_PARTS, "downloaded"],
        default=DEFAULT_PARTS,
        help="by default all but downloaded, which needs PyTorch and timm",
    )
    args = options.parse_args()
    if "downloaded" in args.parts:
        from benchmarks.shift import downloaded

        downloaded.report(Run("shift_downloaded", args), args.data)
    if set(args.parts).isdisjoint(DEFAULT_PARTS):
        return

    run = Run("shift", args)
    if version("frouros") is None:
        print("Frouros is not installed, so the columns of KS and MMD are left out.")
    of_images = cifar.QUICK if args.quick else cifar.Protocol()
    of_sensors = sensor.QUICK if args.quick else sensor.Protocol()
    reports = [report for part, report in IMAGE_PARTS.items() if part in args.parts]
    if reports:
        experiment = cifar.Experiment(run, of_images, args.data)
        for report in reports:
            report(experiment)
    if "adaptation" in args.parts:
        adaptation.report(cifar.Experiment(run, of_images, args.data, "plain"))
    if "watching" in args.parts:
        watching.report(cifar.Experiment(run, of_images, args.data), of_sensors, args.data)
    if "sensor" in args.parts:
        sensor.report(run, of_sensors, args.data)
    run.record(
        images=asdict(of_images),
        sensors=asdict(of_sensors),
        streams=asdict(watching.QUICK if args.quick else watching.Protocol()),
        peers={name: version(name) for name in ("frouros", "online-cp")},
    )


if __name__ == "__main__":
    main()

"""Times every feature through Python, the command line and HTTP, each beside a peer or a yardstick.

    python -m benchmarks DATA [--quick] [--only scan serve] [--litellm-python ENV/bin/python]

DATA holds manifest.csv, nips17/, imagenet/ and large/. The attack's peer is torchattacks
(`pip install --no-deps torchattacks`). Where sparsify is installed, it is the SAE trainer's.
"""

import argparse
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.suite import fitting, scanning, serving, treating
from benchmarks.suite.bench import HEADER, Bench

FEATURES = {
    "scan": scanning.scan,
    "scan_many": scanning.scan_many,
    "bulk": scanning.bulk,
    "serve": serving.serve,
    "repair": treating.repair,
    "diagnose": treating.diagnose,
    "attack": treating.attack,
    "train-sae": fitting.train_sae,
    "fit": fitting.fit_detector,
    "protect": fitting.protect_model,
    "saegis": fitting.saegis,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(FEATURES), default=list(FEATURES))
    parser.add_argument("--quick", action="store_true", help="fewer repeats and smaller data sets")
    parser.add_argument("--litellm-python", help="a Python that has litellm[proxy], as the proxy's peer")
    args = parser.parse_args()
    if not (args.data / "manifest.csv").is_file():
        parser.error(f"{args.data} has no manifest.csv")
    failed = []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Bench(args.data, Path(folder), quick=args.quick, litellm=args.litellm_python)) as bench,
    ):
        print(f"{bench.device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n\n{HEADER}")
        for feature in args.only:
            try:
                for row in FEATURES[feature](bench):
                    print(row.line(feature), flush=True)
            except Exception, SystemExit:  # The other features' figures are still worth having.
                traceback.print_exc()
                failed.append(feature)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

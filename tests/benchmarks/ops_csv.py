"""Times `ops --csv` on 100,000 ops and on a million: python -m tests.benchmarks.ops_csv"""

import tempfile
from pathlib import Path

from tests.benchmarks.first_bad_scale import record_steps, write_long
from tests.benchmarks.repeated import read_steps, run_command


def main():
    with tempfile.TemporaryDirectory() as folder:
        record_steps(short := Path(folder, "short.h5"))
        for ops in (100_000, 1_000_000):
            write_long(read_steps(short), trace := Path(folder, f"{ops}.h5"), ops)
            done = run_command("ops", "--csv", trace)
            rows = done.output.count(b"\n")
            print(f"{rows:,} rows in {done.seconds:.1f} s: {rows / done.seconds:,.0f} a second")


if __name__ == "__main__":
    main()

"""Time Evenhand and its peers, and write the tables of docs/speed.md. Use an idle machine."""

import argparse
import compileall
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import evenhand
from benchmarks.pages import fill
from benchmarks.speed.parts import PARTS, run_part


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="a trial on fewer rows; not written")
    arguments, failed_parts = parser.parse_args(), []
    # An installed package has its bytecode; a checkout may not.
    compileall.compile_dir(Path(evenhand.__file__).parent, quiet=1)
    for part in arguments.part or PARTS:
        start_time = time.perf_counter()
        try:
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
                text, succeeded = executor.submit(run_part, part, arguments.scale).result()
            print(f"{part}, in {time.perf_counter() - start_time:.0f} s\n{text}\n", flush=True)
            if arguments.scale == 1:
                fill("speed.md", part, text)
        except (Exception, SystemExit) as error:
            print(f"{part}: {error!r}", flush=True)
            succeeded = False
        failed_parts += [] if succeeded else [part]
    if failed_parts:
        raise SystemExit(f"Failed: {', '.join(failed_parts)}.")


if __name__ == "__main__":
    main()

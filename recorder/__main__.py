"""`python -m recorder -o run.h5 train.py ARGS` records a script without changing it."""

import sys

from recorder.launch.run import main

if __name__ == "__main__":
    main(sys.argv[1:])

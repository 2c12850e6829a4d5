"""`torchrun -m nananalyze run train.py`."""

from nananalyze import main

if __name__ == "__main__":
    main()

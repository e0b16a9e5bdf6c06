import sys

from vlmcount_lab.cli import main

if __name__ == "__main__":
    sys.exit(main())

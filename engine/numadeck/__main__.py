"""`python -m numadeck`."""

from numadeck.cli.main import main

main()

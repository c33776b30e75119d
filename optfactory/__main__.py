"""`python -m optfactory`."""

from optfactory.cli import main

main()

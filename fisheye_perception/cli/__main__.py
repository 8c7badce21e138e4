"""`python -m fisheye_perception.cli`."""

from fisheye_perception.cli.main import main

main()

"""The command line: argument and output formats, no maths."""

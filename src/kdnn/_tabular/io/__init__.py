"""Read files into a `Table`, and write results to files."""

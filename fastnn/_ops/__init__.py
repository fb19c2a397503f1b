"""For each operation: checks the arguments and makes a plan, given a back end."""

"""What every layer builds on: arguments, dtypes, layouts, plans, limits and the back end protocol."""

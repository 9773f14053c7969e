"""The executors of a program."""

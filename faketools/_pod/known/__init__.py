"""The values that a dry run can know, and those that `read_as` makes up."""

"""The output of an export: writing its files, and ensuring that they replace no file of the user's."""

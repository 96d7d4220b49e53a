"""Inputs that are the rows of tables. A format finds each file's `RowGroup`s and reads them, and the rest is shared."""

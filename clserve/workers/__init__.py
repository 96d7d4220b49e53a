"""The pool. A batch goes from `pool` through `submit`, `scheduling` and `transport` to one of the `actors`."""

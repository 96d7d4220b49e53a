"""One folder for each kind of kernel: its `.cl` files, and the lowering that picks their tiles and launches them."""

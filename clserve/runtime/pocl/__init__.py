"""What PoCL, the CPU driver, needs in order to build programs quickly and correctly."""

"""Loading OpenCL, finding devices, and what each can do."""

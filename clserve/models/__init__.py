"""Models from the Hugging Face hub, from folders and from PyTorch, and the defaults that they give a job."""

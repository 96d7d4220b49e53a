"""What a job does before Ray starts: it loads the model, tries it on a sample, and finds the inputs left to do."""

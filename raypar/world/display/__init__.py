"""What a person sees of a world: output, progress, its picture and its timeline."""

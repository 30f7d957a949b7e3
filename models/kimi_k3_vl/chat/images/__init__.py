"""A request's images, from their sources to the patches that the vision tower reads."""

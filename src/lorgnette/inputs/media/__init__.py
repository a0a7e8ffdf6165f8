"""From a URL, a path, bytes or an array to the picture that a viewer would show."""

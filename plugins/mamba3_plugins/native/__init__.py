"""Native libraries that run the plugin node without Python."""

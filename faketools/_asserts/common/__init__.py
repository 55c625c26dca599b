"""What all assertions share: options, failures, leaves and patterns."""

"""What exists only for a device's speed. Nothing here changes a result beyond rounding."""

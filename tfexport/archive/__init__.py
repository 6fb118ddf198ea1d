"""What an export holds: signatures, manifest, warm-up requests and version folders."""

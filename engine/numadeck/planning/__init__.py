"""Where each weight goes, in which format, and whether it fits."""

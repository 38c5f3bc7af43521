"""An ingress replica's client of the engines: routing, and resubmission after a failure."""

"""Says why an agent isn't learning. `checkups` fill a `record`, in which `faults` looks for the evidence."""

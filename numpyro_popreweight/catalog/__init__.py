"""What was measured: tables of samples, their default priors, and injections."""

"""The Transformer Lab plugin: a job's form in, a run of the evaluator, and its results back on the job."""

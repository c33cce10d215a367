"""The Transformer Lab plugin: reads a job's form, runs the evaluator, and shows the results on the job."""

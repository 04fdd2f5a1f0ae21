"""Fine-tuning on packed batches: one loop for every model that `learner.Learner` describes."""

# Prompt or fine-tune? For a user's table or task, on a CPU. What does not apply to the task is left out.
seeds: [42]
left_out:
  - "All seeds but the first, and all templates but the first."
  - "The fine-tuned decoder."

experiments:
  - {shots: 0, split: &both [evaluation, calibration], limit: 500}
  - {shots: 4, split: *both, limit: 500}
  - {shots: 8, sampling: retrieved, split: *both, limit: 500}
  - {method: ngram, split: *both, limit: 500}
  - {method: lstm, min_steps: 300, split: *both, limit: 500}
  - {method: mask, split: *both, limit: 500}
  - {method: finetune, min_steps: 300, split: *both, limit: 500}

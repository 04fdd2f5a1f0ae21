# Prompt or fine-tune? For a user's table or task, on a GPU. What does not apply to the task is left out.
seeds: [42, 43, 44]

experiments:
  - {template: all, shots: 0, split: &both [evaluation, calibration]}
  - {template: all, shots: 4, split: *both}
  - {template: all, shots: 16, split: *both}
  - {template: all, shots: 4, sampling: retrieved, split: *both}
  - {template: all, shots: 16, sampling: retrieved, split: *both}
  - {method: ngram, split: *both}
  - {method: lstm, min_steps: 1000, split: *both}
  - {method: mask, template: all, shots: 0, split: *both}
  - {method: mask, template: all, shots: 4, split: *both}
  - {method: finetune, min_steps: 1000, split: *both}
  - {method: finetune, model: decoder, min_steps: 1000, split: *both}

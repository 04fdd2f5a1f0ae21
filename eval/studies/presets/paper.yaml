# The protocol of Kossayakova et al. (2025), with baselines and ablations. It is meant for a GPU.
name: paper
seeds: [42, 43, 44]
table_shots: {sst2: 4, mnli: 6, squad_v2: 1}

experiments:
  # Prompting: every wording, as k grows. Cells on the calibration split choose the recommendation.
  - {task: sst2, template: all, shots: [0, 1, 2, 4, 8, 16], split: &both [evaluation, calibration], max_tokens: 512}
  - {task: mnli, template: all, shots: [0, 3, 6], split: *both, max_tokens: 512}
  - {task: squad_v2, template: all, shots: [0, 1, 2], split: *both, max_tokens: 512}
  - {task: squad_v2, shots: [0, 1], answering: span, split: *both, max_tokens: 512}
  - {task: wikitext2, max_tokens: 512}

  # Fine-tuning, with the paper's recipe
  - {task: [sst2, mnli, squad_v2], method: finetune, split: *both}

  # Depth
  - {task: [sst2, mnli], method: finetune, layers: [2, 4, 6, 8, 10], seeds: 42}
  - {task: sst2, shots: 4, layers: [2, 4, 6, 8, 10], max_tokens: 512}
  - {task: mnli, shots: 6, layers: [2, 4, 6, 8, 10], max_tokens: 512}

  # Sensitivity to the order of demonstrations, and to a line before the prompt
  - {task: sst2, shots: 4, order: [1, 2, 3, 4], max_tokens: 512}
  - {task: mnli, shots: 6, order: [1, 2, 3, 4], max_tokens: 512}
  - task: sst2
    shots: [0, 4]
    max_tokens: 512
    persona: &personas ["You are a careful linguist.", "You are a hurried student.", "Answer each item correctly."]
  - {task: mnli, shots: [0, 6], persona: *personas, max_tokens: 512}

  # Architecture apart from training, and methods without a transformer
  - {task: [sst2, mnli], method: finetune, model: decoder, split: *both}
  - {task: sst2, method: mask, template: all, shots: [0, 4], split: *both}
  - {task: mnli, method: mask, shots: [0, 6], split: *both}
  - {task: [sst2, mnli], method: ngram, split: *both}
  - {task: [sst2, mnli], method: lstm, split: *both}

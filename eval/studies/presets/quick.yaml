# The paper's study, cut down for a CPU.
name: quick
seeds: [42, 43, 44]
table_shots: {sst2: 4, mnli: 6, squad_v2: 1}
left_out:
  - "Fine-tuning on MNLI and SQuAD v2."
  - "The full recipe: transformers train for one epoch, not three."
  - "Two of the five templates on MNLI and SQuAD v2, and most values of k."
  - "All seeds but the first in the sweeps, the fine-tuned decoder, the prompted encoder and the LSTM."

experiments:
  - {task: sst2, template: all, shots: [0, 4], split: &both [evaluation, calibration], limit: 300}
  - {task: sst2, shots: 16, split: *both, limit: 300}
  - {task: mnli, template: [relation, harness, follows], shots: [0, 6], split: *both, limit: 150}
  - {task: squad_v2, template: [passage, harness, short], shots: [0, 1], split: *both, limit: 60}
  - {task: squad_v2, answering: span, split: *both, limit: 60}
  - {task: wikitext2, limit: 2}

  - {task: sst2, method: finetune, epochs: 1, train_limit: 3000, split: *both, limit: 300}

  - {task: sst2, method: finetune, epochs: 1, train_limit: 3000, layers: [3, 6], seeds: 42, limit: 300}
  - {task: sst2, shots: 4, layers: [3, 6], seeds: 42, limit: 300}

  - {task: sst2, shots: 4, order: [1, 2, 3], seeds: 42, limit: 300}
  - {task: sst2, shots: 4, persona: ["You are a careful linguist.", "You are a hurried student."], seeds: 42, limit: 300}

  - {task: sst2, method: finetune, model: decoder, epochs: 1, train_limit: 3000, seeds: 42, split: *both, limit: 300}
  - {task: sst2, method: mask, template: [review, it_was], shots: [0, 4], seeds: 42, split: *both, limit: 300}
  - {task: sst2, method: ngram, split: *both, limit: 300}
  - {task: mnli, method: ngram, split: *both, limit: 150}
  - {task: sst2, method: lstm, train_limit: 10000, seeds: 42, split: *both, limit: 300}

# The whole pipeline on the data that ships in the package.
name: demo
seeds: [42, 43]
table_shots: {demo_sentiment: 4, demo_inference: 3, demo_questions: 1}
left_out:
  - "Real data. These sets are tiny, model-written and model-labelled: they show the pipeline and are not a benchmark."

experiments:
  - {task: demo_sentiment, template: all, shots: [0, 4], split: &both [evaluation, calibration]}
  - {task: demo_sentiment, shots: 4, order: [1, 2], seeds: 42}
  - {task: demo_sentiment, shots: 4, persona: "You are a careful film critic.", seeds: 42}
  - {task: demo_inference, shots: [0, 3]}
  - {task: demo_questions, shots: [0, 1], seeds: 42}
  - {task: demo_sentiment, shots: 4, layers: 6, seeds: 42}

  - {task: demo_sentiment, method: finetune, epochs: 3, batch_size: 16, learning_rate: 5e-5, split: *both}
  - {task: demo_sentiment, method: mask, template: it_was, split: *both}
  - {task: demo_sentiment, method: ngram, split: *both}
  - {task: demo_sentiment, method: lstm, min_steps: 80, split: *both}
